import numpy as np
import polars as pl
import pytest

from fl_app.config import load_config
from fl_app.tables.task import TableTask


@pytest.fixture
def patients():
    """Rows in which `ill` and `cost` follow from `dose` and `ward`."""
    random = np.random.default_rng(0)
    dose, ward = random.normal(50, 10, 300).round(1), random.choice(["east", "west"], 300)
    risk = dose + 10 * (ward == "west")
    columns = {"dose": dose, "ward": ward, "ill": np.where(risk > 55, "yes", "no")}
    return pl.DataFrame(columns | {"cost": (1000 + 20 * risk).round(1)})


@pytest.fixture
def folder(patients, tmp_path):
    """Three sites of 100, 150 and 50 rows, with the label `ill`."""
    path, rows = tmp_path / "sites", patients.drop("cost")
    path.mkdir()
    rows[:100].write_csv(path / "a.csv")
    rows[100:250].write_parquet(path / "b.parquet")
    rows[250:].write_csv(path / "c.csv")
    return path


@pytest.fixture
def table_task():
    """Build a table task, with `task.` keys as keyword arguments and others as a mapping."""

    def build(data, others=None, **keys):
        keys = {"name": "table", "data": data, "label": "ill"} | keys
        settings = {f"task.{key}".replace("_", "-"): str(value) for key, value in keys.items()}
        return TableTask(load_config(settings | (others or {})))

    return build
