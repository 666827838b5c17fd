import polars as pl
import pytest

from fl_app.commands.schema import command
from fl_app.errors import ConfigError, UserError
from fl_app.tables.schema import read_schema


@pytest.fixture
def draft(tmp_path):
    def run(frame, label="ill"):
        frame.write_csv(tmp_path / "sample.csv")
        command(tmp_path / "sample.csv", label, out=tmp_path / "schema.toml")
        return read_schema(tmp_path / "schema.toml")

    return run


def test_a_draft_has_the_samples_categories_and_scaling(draft, patients):
    schema = draft(patients)
    assert schema.target.categories == ("no", "yes")
    assert schema.columns["ward"].categories == ("east", "west")
    assert schema.columns["dose"].mean == pytest.approx(patients["dose"].mean(), abs=0.1)
    assert schema.columns["dose"].scale == pytest.approx(patients["dose"].std(), abs=0.1)


def test_a_label_of_measurements_is_regressed(draft, patients):
    assert not draft(patients, "cost").target.categories


def test_a_label_of_a_few_codes_is_classified_however_they_are_spelled(draft, patients):
    codes = pl.Series("grade", ["1", "1.0", "2", "10"] * 75)
    assert draft(patients.with_columns(codes), "grade").target.categories == ("1", "2", "10")


def test_columns_that_cannot_teach_are_left_out_with_a_reason(draft, patients, caplog):
    useless = {
        "patient_id": [7 * n % 300 for n in range(300)],
        "line": range(300),
        "name": [f"Person {n}" for n in range(300)],
        "seen": [f"2024-01-{1 + n % 28:02}" for n in range(300)],
        "remark": ["checked"] * 300,
    }
    schema = draft(patients.hstack(pl.DataFrame(useless)))
    assert set(schema.features) == {"dose", "ward", "cost"}
    assert set(schema.left_out) == set(useless)
    assert all(name in caplog.text for name in useless)


@pytest.mark.parametrize(
    "name",
    ["PatientID", "PATIENTID", "patientid", "Case No.", "MRN", "__index_level_0__", "Unnamed: 0.1"],
)
def test_an_identifier_is_left_out_however_it_is_spelled(draft, patients, name):
    rows = patients.with_columns(pl.Series(name, [7 * n % 300 for n in range(300)]))
    assert list(draft(rows).left_out) == [name]


def test_row_numbers_with_gaps_are_left_out_and_measurements_like_them_are_not(draft, patients):
    columns = {
        "line": [n + n // 7 for n in range(300)],
        "hour": [n % 24 for n in range(300)],
        "income": [n * n for n in range(300)],
        "uric acid": [7 * n % 300 for n in range(300)],
        "copy number": [11 * n % 300 for n in range(300)],
    }
    assert list(draft(patients.hstack(pl.DataFrame(columns))).left_out) == ["line"]


def test_a_misspelt_site_column_does_not_become_an_input(folder):
    with pytest.raises(UserError, match="no column 'wrad'"):
        command(folder, "ill", site="wrad")


def test_a_word_among_numbers_is_reported_and_does_not_make_categories(draft, patients):
    doses = patients["dose"].cast(pl.String).scatter(5, "12o")
    with pytest.raises(UserError, match="line 7, column 'dose'"):
        draft(patients.with_columns(doses))


def test_an_edited_schema_is_not_overwritten(draft, patients):
    draft(patients)
    with pytest.raises(FileExistsError):
        draft(patients)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format"),
        ('label = "ill"', 'label = "age"', "must be one of the columns"),
        ("scale = 2", "scale = 0", "columns.dose.scale"),
        ("scale = 2", "sacle = 2", "columns.dose.sacle"),
        ('"yes"', '"no"', "lists a category twice"),
    ],
)
def test_a_wrong_schema_names_its_fault(tmp_path, old, new, message):
    text = 'format = 1\nlabel = "ill"\n[columns]\ndose.scale = 2\nill.categories = ["no", "yes"]'
    (tmp_path / "schema.toml").write_text(text.replace(old, new))
    with pytest.raises(ConfigError, match=message):
        read_schema(tmp_path / "schema.toml")
