import polars as pl
import pytest
import torch

from fl_app import Client
from fl_app.census import take_census
from fl_app.commands.schema import command as draft
from fl_app.errors import ConfigError, UserError

PRIVATE = {"privacy.mode": "record", "privacy.epsilon": 8}


@pytest.fixture
def schema(folder, tmp_path):
    draft(folder, "ill", out=tmp_path / "schema.toml")
    return tmp_path / "schema.toml"


def holdings(task):
    task.load()
    names = task.clients()
    return {name: task.client_data(Client(name, i, len(names))) for i, name in enumerate(names)}


def sizes(task):
    return {name: (len(data.train), len(data.test)) for name, data in holdings(task).items()}


def test_each_file_is_a_client_that_holds_out_a_fifth(table_task, folder):
    (folder / "empty.csv").write_text("dose,ward,ill\n")
    (folder / "notes.md").write_text("Not a table.")
    expected = {"a": (80, 20), "b": (120, 30), "c": (40, 10), "empty": (0, 0)}
    assert sizes(table_task(folder)) == expected


def test_a_site_column_splits_one_file_and_is_no_input(table_task, patients, tmp_path):
    patients.with_columns(pl.Series("clinic", ["X", "x ", "Y"] * 100)).write_csv(tmp_path / "t.csv")
    task = table_task(tmp_path / "t.csv", site="Clinic")
    assert sizes(task) == {"X": (160, 40), "Y": (80, 20)}
    assert "clinic" not in task.schema.columns


@pytest.mark.parametrize("label", ["ill", "cost"])
@pytest.mark.parametrize("each", ["", 200])
def test_a_partition_never_trains_on_a_held_out_row(table_task, patients, tmp_path, label, each):
    patients.write_csv(tmp_path / "t.csv")
    task = table_task(
        tmp_path / "t.csv", {"num-supernodes": 7}, label=label, examples_per_client=each
    )
    clients = holdings(task).values()
    train = {row for data in clients for row in data.train.indices}
    test = {row for data in clients for row in data.test.indices}
    assert len(clients) == 7
    assert train and test and not train & test
    assert each or (len(train), len(test)) == (240, 60)


def test_a_device_gets_the_examples_that_its_simulated_twin_has(table_task, folder, schema):
    simulated = holdings(table_task(folder))["c"]
    deployed = table_task(folder / "c.csv", schema=schema).client_data(Client("c"))
    for ours, theirs in [(simulated.train, deployed.train), (simulated.test, deployed.test)]:
        assert all(map(torch.equal, ours.dataset[ours.indices], theirs.dataset[theirs.indices]))


def test_outside_a_simulation_the_schema_is_not_derived(table_task, folder):
    task = table_task(folder / "a.csv")
    for use in (task.model, lambda: task.client_data(Client("a"))):
        with pytest.raises(ConfigError, match="fl-app schema"):
            use()


def test_under_privacy_the_schema_is_not_derived(table_task, folder):
    with pytest.raises(ConfigError, match="outside the privacy guarantee"):
        table_task(folder, PRIVATE)


def test_under_privacy_only_a_simulation_holds_rows_out(table_task, folder, schema):
    assert sizes(table_task(folder, PRIVATE, schema=schema))["c"] == (40, 10)
    deployed = table_task(folder / "c.csv", PRIVATE, schema=schema).client_data(Client("c"))
    assert (len(deployed.train), deployed.test) == (50, None)


def test_the_server_can_bring_its_own_test_rows(table_task, folder, schema):
    test = (folder / "c.csv").rename(folder.parent / "public.csv")
    task = table_task(folder, schema=schema, test_data=test)
    assert len(task.server_data()) == 50


@pytest.mark.parametrize("data", [".", "c.csv"])
def test_the_servers_test_rows_are_not_trained_on(table_task, folder, data):
    with pytest.raises(ConfigError, match=r"c\.csv is in task\.data too"):
        table_task(folder / data, test_data=folder / ".." / folder.name / "c.csv").load()


@pytest.mark.parametrize("missing", ["", "N/A", "NaN", "null"])
def test_a_missing_site_is_not_a_site(table_task, tmp_path, missing):
    (tmp_path / "t.csv").write_text(f"region,dose,ill\nNA,1,no\nEU,2,yes\n{missing},3,no\n")
    with pytest.raises(UserError, match=r"line 4.*every row needs its site"):
        table_task(tmp_path / "t.csv", site="region").load()


def test_the_raw_data_is_as_large_as_its_files_and_not_as_its_encoding(table_task, tmp_path):
    rows = [f"{n % 2},{n % 50 + 10}a{n % 5}b\n" for n in range(1000)]  # 8 bytes, and 50 inputs.
    (tmp_path / "t.csv").write_text("ill,code\n" + "".join(rows))
    task = table_task(tmp_path / "t.csv", holdout=0)
    task.load()
    assert take_census(task).data_bytes == 8000


def test_settings_that_contradict_the_files_are_refused(table_task, folder, schema):
    with pytest.raises(ConfigError, match="has 3 sites"):
        table_task(folder, {"num-supernodes": 5}).load()
    with pytest.raises(ConfigError, match="the schema's label is ill"):
        table_task(folder, schema=schema, label="dose")
    (folder / "b.csv").write_text("dose,ward,ill\n")
    with pytest.raises(UserError, match="2 files are named b"):
        table_task(folder).load()
