import json
import subprocess

import pytest

from fl_app.errors import ConfigError
from fl_app.privacy.planning import plan


def test_the_command_gives_the_reference_epsilon():
    line = (
        "fl-app privacy --noise-multiplier 1.1 --sample-rate 0.1 --rounds 100 --delta 1e-5 --json"
    )
    found = json.loads(subprocess.check_output(line.split()))
    assert found["noise_multiplier"] == 1.1
    assert 5.91265 <= found["epsilon"] <= 5.9127 * 1.01


def test_local_has_twice_the_sensitivity_and_no_credit_for_sampling():
    found = plan("local", None, 0.05, 0.01, 1, 1e-5)
    assert found.epsilon == pytest.approx(969.65, abs=0.005)
    assert "no real protection" in found.notes[-1]
    assert plan("local", 969.65, None, 1, 1, 1e-5).noise_multiplier == pytest.approx(0.05, rel=1e-3)


def test_the_noise_for_a_budget():
    found = plan("central", 1.8282, None, 0.01, 1000, 1e-5)
    assert found.noise_multiplier == pytest.approx(1, rel=2e-3)
    assert found.epsilon <= 1.8282


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, None, 1, 1, 1e-5), "either"),
        ((1, 1, 1, 1, 1e-5), "either"),
        ((None, 0, 1, 1, 1e-5), "--noise-multiplier"),
        ((float("nan"), None, 1, 1, 1e-5), "--epsilon"),
        ((1, None, 2, 1, 1e-5), "--sample-rate"),
        ((1, None, 1, 0, 1e-5), "--rounds"),
        ((1, None, 1, 1, 0), "--delta"),
    ],
)
def test_an_impossible_plan_names_its_option(arguments, message):
    with pytest.raises(ConfigError, match=message):
        plan("central", *arguments)
