import io

import polars as pl
import pytest

from fl_app.commands.predict import command
from fl_app.errors import UserError
from simulation import simulate


@pytest.fixture
def train(tmp_path):
    def run(rows, label, model="logistic"):
        rows.write_csv(tmp_path / "train.csv")
        task = {"name": "table", "data": tmp_path / "train.csv", "label": label, "partition": "iid"}
        settings = {"num-server-rounds": 15, "num-supernodes": 2, "task": task}
        settings["task.model"] = model
        result = simulate(settings, out=tmp_path / "run", backend="inline", report=False)
        (tmp_path / "train.csv").unlink()
        return result

    return run


@pytest.fixture
def predict(tmp_path, capsys):
    def run(rows, keep=None):
        rows.write_csv(tmp_path / "new.csv")
        capsys.readouterr()
        command(tmp_path / "run", tmp_path / "new.csv", keep)
        return pl.read_csv(io.StringIO(capsys.readouterr().out))

    return run


def test_a_classifier_labels_new_rows(train, predict, patients):
    result, new = train(patients[:200].drop("cost"), "ill"), patients[200:]
    assert [site.examples > 0 for site in result.summary.client_results] == [True, True]
    answer = predict(new.select("ward", "dose"), keep=["dose"])
    assert answer.columns == ["row", "dose", "prediction", "p(no)", "p(yes)"]
    assert answer["dose"].equals(new["dose"])
    assert (answer["prediction"] == new["ill"]).mean() > 0.9
    assert ((answer["p(yes)"] > 0.5) == (answer["prediction"] == "yes")).all()
    assert predict(new[:0]).is_empty()


def test_a_regression_answers_in_the_labels_units(train, predict, patients):
    result, new = train(patients[:200].drop("ill"), "cost"), patients[200:]
    assert result.summary.metrics["mae"] < 5
    assert (predict(new)["prediction"] - new["cost"]).abs().max() < 5


def test_an_own_model_need_not_count_its_inputs(train, predict, patients, tmp_path):
    layers = "nn.LazyLinear(8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)"
    (tmp_path / "net.py").write_text(f"from torch import nn\nnet = lambda: nn.Sequential({layers})")
    train(patients[:200].drop("cost"), "ill", f"{tmp_path}/net.py:net")
    assert (predict(patients[200:])["prediction"] == patients[200:]["ill"]).mean() > 0.9


def test_tied_weights_are_loaded(train, predict, patients, tmp_path):
    layers = "nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2)"
    (tmp_path / "net.py").write_text(
        f"from torch import nn\ndef net():\n    tied = nn.Sequential({layers})\n"
        "    tied[2].weight = tied[0].weight\n    return tied"
    )
    train(patients[:200].drop("cost"), "ill", f"{tmp_path}/net.py:net")
    assert (predict(patients[200:])["prediction"] == patients[200:]["ill"]).mean() > 0.9


def test_a_model_with_more_outputs_than_classes_is_named(train, predict, patients, tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\nnet = lambda: nn.LazyLinear(10)")
    train(patients.drop("cost"), "ill", f"{tmp_path}/net.py:net")
    with pytest.raises(UserError, match="gives 10 numbers for a row, and the label needs 2"):
        predict(patients)


def test_text_that_a_spreadsheet_would_run_stays_text(train, predict, patients):
    train(patients.drop("cost").with_columns(pl.col("ill").replace("yes", "=1+1")), "ill")
    rows = pl.DataFrame({"dose": [90, 90], "ward": "west", "@who": ["@SUM(A1)", "-5"]})
    answer = predict(rows, keep=["@who"])
    assert answer["prediction"].to_list() == ["'=1+1"] * 2
    assert answer["'@who"].to_list() == ["'@SUM(A1)", "-5"]


def test_a_run_on_images_is_refused(predict, patients, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.toml").write_text("seed = 0")
    with pytest.raises(UserError, match="not a run on tables"):
        predict(patients)
