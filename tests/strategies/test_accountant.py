"""ε against published values, a closed form and Opacus."""

import json
import math
import subprocess
import sys

import pytest
from scipy import optimize, stats

from strategies.privacy.accountant import Accountant, Mechanism, calibrate, epsilon

# dp-accounting's privacy loss distributions on their default fine grid, and the rounding.
REFERENCES = [
    (1.0, 0.01, 1000, 1e-5, 1.8282, 5e-5),
    (1.1, 0.1, 100, 1e-5, 5.9127, 5e-5),
    (2.0, 1, 50, 1e-5, 20.6755, 5e-5),
    (0.05, 1, 1, 1e-5, 284.39, 5e-3),
    (0.025, 1, 1, 1e-5, 969.65, 5e-3),
    (0.8, 0.005, 5000, 1e-6, 3.6624, 5e-5),
]


@pytest.mark.parametrize(("z", "rate", "steps", "delta", "reference", "rounding"), REFERENCES)
def test_epsilon_is_never_below_the_reference_nor_far_above(
    z, rate, steps, delta, reference, rounding
):
    assert reference - rounding <= epsilon(Mechanism(z, rate), steps, delta) <= 1.01 * reference


@pytest.mark.parametrize(("z", "rate", "steps"), [(2.15, 0.034, 1180), (4.0, 0.01, 20_001)])
def test_epsilon_lies_within_opacus_error_bars(z, rate, steps):
    from opacus.accountants import PRVAccountant

    theirs = PRVAccountant()
    theirs.history = [(z, rate, steps)]
    upper = theirs.get_epsilon(1e-5, eps_error=0.02)
    assert upper - 0.041 <= epsilon(Mechanism(z, rate), steps, 1e-5) <= upper


@pytest.mark.parametrize(
    ("z", "rate", "delta"),
    [(1, 0.3, 1e-5), (0.1, 0.01, 1e-5), (0.5, 1e-9, 1e-30), (1, 1e-9, 1e-20), (1e4, 1e-9, 1e-30)],
)
def test_one_step_is_never_below_its_closed_form(z, rate, delta):
    def excess(threshold):
        """δ at the ε for which outputs above `threshold` are those that tell, less the target."""
        ratio = math.exp((threshold - 0.5) / z**2)
        return (
            rate * (stats.norm.sf(threshold, 1, z) - ratio * stats.norm.sf(threshold, 0, z)) - delta
        )

    threshold = optimize.brentq(excess, 0.5, 1 + 15 * z)
    exact = math.log1p(rate * math.expm1((threshold - 0.5) / z**2))
    assert 0 < exact <= epsilon(Mechanism(z, rate), 1, delta) < math.inf


def test_epsilon_rises_step_by_step_to_the_same_total():
    accountant = Accountant(Mechanism(1.1, 0.1), 100, 1e-5)
    spent = [accountant.epsilon(steps) for steps in range(101)]
    assert spent == sorted(set(spent))
    assert spent[0] == 0
    assert 5.91265 <= spent[100] <= 5.9127 * 1.01


def test_epsilon_rises_round_by_round_to_the_same_total():
    accountant = Accountant(Mechanism(1.0, 0.01), 1000, 1e-5)
    spent = [accountant.epsilon(steps) for steps in range(0, 1001, 50)]
    assert spent == sorted(set(spent))
    assert 1.8282 <= spent[-1] <= 1.8282 * 1.01


def test_no_noise_is_no_privacy():
    assert epsilon(Mechanism(0, 0.1), 1, 1e-5) == math.inf


@pytest.mark.parametrize(("target", "rate", "steps"), [(4, 0.1, 200), (1, 1, 50), (0.1, 0.01, 30)])
def test_calibration_spends_just_under_the_budget(target, rate, steps):
    spent = epsilon(Mechanism(calibrate(target, rate, steps, 1e-5), rate), steps, 1e-5)
    assert 0.995 * target <= spent <= target


def test_a_budget_out_of_reach_is_an_error():
    with pytest.raises(ValueError, match="cannot be reached"):
        calibrate(1e-3, 1, 10**12, 1e-30)


EXTREMES = """
import json, time
from strategies.privacy.accountant import Mechanism, calibrate, epsilon
rows = []
for function, *arguments in [
    (epsilon, Mechanism(0.05), 20, 1e-5),
    (epsilon, Mechanism(0.05, 0.5), 10**7, 1e-5),
    (epsilon, Mechanism(1e-3, 1e-9), 10**7, 1e-5),
    (epsilon, Mechanism(20, 0.5), 10**7, 1e-5),
    (epsilon, Mechanism(1e6, 0.999999), 10**12, 1e-30),
    (epsilon, Mechanism(1, 0.01), 1000, 1e-14),
    (calibrate, 1e6, 0.5, 10, 1e-5),
    (calibrate, 1e-3, 1e-9, 10**5, 1e-30),
    (calibrate, 1e-3, 0.1, 10**7, 1e-5),
]:
    start = time.process_time()
    rows.append((function(*arguments), time.process_time() - start))
print(json.dumps([rows, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_extreme_inputs_take_seconds_and_bounded_memory():
    done = subprocess.run(
        [sys.executable, "-c", EXTREMES], capture_output=True, check=True, timeout=200
    )
    rows, kilobytes = json.loads(done.stdout)
    assert all(0 < value < math.inf and seconds < 15 for value, seconds in rows), rows
    assert kilobytes < 700_000
