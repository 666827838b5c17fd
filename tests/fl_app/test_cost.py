import pytest
import typer
from typer.testing import CliRunner

from fl_app.commands.cost import command
from fl_app.errors import ConfigError
from simulation import simulate


def cost(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("parameters", ["5M", "5e6", "5,000,000", "5000000"])
def test_the_worked_traffic_case(parameters):
    plan = ["--parameters", parameters, "--clients", "50", "--rounds", "20"]
    assert cost(*plan, "--examples", "2M", "--example-size", "120 KB").output.splitlines()[:4] == [
        "A transfer  20.0 MB",
        "A round     2.0 GB for 50 clients",
        "The run     40.0 GB in 20 rounds (20,000,000,000 bytes down, 20,000,000,000 up)",
        "Centralising the data would take 240.0 GB: federated training sends 6 times less.",
    ]


@pytest.mark.parametrize(
    "settings",
    [
        "num-supernodes=7 fraction-train=0.4 task.model=cnn",
        "strategy.name=scaffold",
        "privacy.mode=local privacy.epsilon=4 privacy.max-participations=2",
    ],
)
def test_a_real_run_sends_what_was_planned(tmp_path, settings):
    settings = f"num-server-rounds=3 task.model=logistic {settings}"
    summary = simulate(settings, out=tmp_path / "run", backend="inline", report=False).summary
    planned = cost("--run-config", settings).output
    assert f"({summary.bytes_down:,} bytes down, {summary.bytes_up:,} up)" in planned


@pytest.mark.parametrize(
    ("option", "value"),
    [("--parameters", text) for text in ("0", "1.5", "2,5M", "nan", "inf", "", "many")]
    + [("--example-size", text) for text in ("0", "-1", "120,000", "12 bananas")],
)
def test_a_number_that_could_be_misread_is_refused(option, value):
    result = cost("--clients", "2", option, value)
    assert (result.exit_code, "Invalid value" in result.output) == (2, True)


def test_half_a_description_is_refused():
    with pytest.raises(ConfigError, match="give both"):
        cost("--examples", "10")
    with pytest.raises(ConfigError, match="also give --clients"):
        cost("--parameters", "10")


def test_a_table_needs_no_schema_when_the_data_is_described(tmp_path):
    (tmp_path / "t.csv").write_text("dose,ill\n1,no\n5,yes\n")
    settings = f"task.name=table task.data={tmp_path} task.label=ill task.model=logistic"
    output = cost("-c", settings, "--examples", "1M", "--example-size", "1KB").output
    assert "A transfer  24 bytes" in output  # Two classes, of two inputs and a bias.
    assert "would take 1.0 GB" in output
