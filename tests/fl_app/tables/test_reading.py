import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_app.tables import reading
from fl_app.tables.encoding import encode
from fl_app.tables.numerals import read_numerals
from fl_app.tables.reading import read_tables
from fl_app.tables.schema import Column, Schema
from fl_app.tables.table import TableError

SCHEMA = Schema(
    format=1,
    label="ill",
    columns={
        "ill": Column(categories=("no", "yes")),
        "dose": Column(mean=1000, scale=500),
        "ward": Column(categories=("1", "Süd")),
    },
)
CLEAN = "dose,ward,ill\n1250.5,1,yes\n,Süd,no\n-500,,no\n"
# The scaled dose, whether it is missing, and the two wards.
INPUTS = [[0.501, 0, 1, 0], [0, 1, 0, 1], [-3, 0, 0, 0]]

SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": "dose;ward;ill\n1.250,5;1,0;yes\n;Süd;no\n-500;;no\n",
    "mixed marks": "dose;ward;ill\n1250,5;1.0;yes\n;Süd;no\n-500,0;;no\n",
    "thousands and brackets": 'dose,ward,ill\n"1,250.5",1,yes\n,Süd,no\n(500),,no\n',
    "order and case": "ILL,Ward, Dose\nYes,1.0,1250.5\nNO,su\u0308d,\nno,,-5e2\n",
    "blank rows": CLEAN.replace("yes\n", "yes\n\n,,\n  \n") + "\n,,\n",
    "title": "Who is ill, by dose\nExported today,,\n\n" + CLEAN,
    "wrapped header": '"free\ntext",dose,ward,ill,"more\ntext"\n'
    ",1250.5,1,yes,\n,,Süd,no,\n,-500,,no,\n",
    "title with a quote": 'A,"1 bed\n"dose","ward","ill"' + CLEAN.removeprefix("dose,ward,ill"),
    "spaces after quotes": CLEAN.replace("dose,ward,ill", '"dose" , "ward" , "ill" '),
    "separator hint": "sep=,\n" + CLEAN,
    "missing marks": "dose,ward,ill\n1250.5,1,yes\n?,Süd,no\n-500,NA,no\n",
    "extra column": 'dose,note,ward,ill\n1250.5,"a,\nb",1,yes\n,,Süd,no\n-500,x,,no\n',
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "row without a label": CLEAN + "7,1,\n",
}

REFUSED = {
    "dose,ward,ill\n\n1,1,yes\nhigh,1,no\n": r"line 4, column 'dose': not a number.*'high'",
    'dose,ward,ill,n\n1,1,yes,"a\nb"\n1,2,no,\n': r"line 4, column 'ward': not one of the schema's",
    'dose,"a\nb",ward,ill\n1,,1,maybe\n': r"line 3, column 'ill'",
    "dose,ward,ill\n1,1,maybe\n": r"line 2, column 'ill'",
    "dose,ward,ill\ninf,1,no\n": r"line 2, column 'dose'",
    'dose,ward,ill\n"1,250",1,no\n': r"line 2, column 'dose': its mark could be",
    "dose;ward;ill\n1.250;1;no\n": r"line 2, column 'dose': its mark could be",
    "dose;ward;ill\n1,5;1;no\n2.5;1;no\n1,250;1;no\n": r"line 4, column 'dose': its mark could be",
    "dose,ward,ill\n1,5,1,no\n": r"line 2: 4 cells under a header of 3",
    "dose,ward,ill\n1,no\n": r"line 2: 2 cells under a header of 3",
    'dose,ward,ill\n1,"1,no\n2,1,no\n': r"line 2: .*stray quote",
    "dose,ill\n1,no\n": r"no column 'ward'",
    "dose,Dose,ward,ill\n1,2,1,no\n": r"two columns are named 'dose'",
    "id,dose,ward,ill\na,1,1,no\nTotal,1,,\n": r"line 3.*row of totals",
    "": r"no header",
}


def encoded(tmp_path, text):
    (tmp_path / "site.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return encode(read_tables(tmp_path / "site.csv", SCHEMA.columns), SCHEMA)[0].tensors


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_examples(tmp_path, form):
    inputs, targets = encoded(tmp_path, SAVED[form])
    np.testing.assert_allclose(inputs, INPUTS, atol=1e-6)
    assert targets.tolist() == [1, 0, 0]


def test_parquet_gives_the_same_examples(tmp_path):
    frame = {
        "ward": ["1", "Süd", None],
        "dose": [1250.5, math.nan, -500],
        "ill": ["yes", "no", "no"],
    }
    pl.DataFrame(frame, strict=False).write_parquet(tmp_path / "site.parquet")
    examples, _ = encode(read_tables(tmp_path, SCHEMA.columns), SCHEMA)
    np.testing.assert_allclose(examples.tensors[0], INPUTS, atol=1e-6)


@pytest.mark.parametrize("text", REFUSED)
def test_a_file_that_does_not_fit_is_refused_with_the_place(tmp_path, text):
    with pytest.raises(TableError, match=r"site\.csv.*" + REFUSED[text]):
        encoded(tmp_path, text)


def test_another_encoding_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(TableError, match="save it as CSV UTF-8"):
        encoded(tmp_path, CLEAN.encode("cp1252"))


def test_what_may_leave_a_device_quotes_no_cell(tmp_path):
    with pytest.raises(TableError, match="Jane") as caught:
        encoded(tmp_path, "dose,ward,ill\nJane,1,no\n")
    assert "line 2, column 'dose'" in caught.value.public
    assert "Jane" not in caught.value.public


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(TableError, match="past the limit of 2 GiB"):
        read_tables(tmp_path, ["ill"])


@pytest.mark.parametrize(("name", "advice"), [("d.xlsx", "save it as CSV"), ("d.csv.gz", "unpack")])
def test_an_unreadable_table_among_the_sites_is_not_passed_over(folder, name, advice):
    (folder / name).touch()
    with pytest.raises(TableError, match=f"{name}.*{advice}"):
        read_tables(folder, ["ill"])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,"]))
def test_numbers_survive_each_way_of_grouping(cents, marks):
    texts = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    numerals = read_numerals(pl.Series(texts), point_is_usual=marks[1] == ".")
    assert numerals.values.tolist() == [cent / 100 for cent in cents]
    assert not numerals.ambiguous.any()
