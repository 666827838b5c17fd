from pathlib import Path

import dp_accounting
import pytest

from deploy import cli
from deploy.device.ledger import Ledger, Spend, charge
from deploy.device.policy import Policy
from deploy.kit import DeviceState
from deploy.storage import exclusive
from fl_app.config import load_config
from fl_app.errors import UserError
from fl_app.messaging.refusal import Refusal
from strategies.privacy.accountant import Mechanism

HASH = "ab" * 32
LOCAL = {"privacy.mode": "local", "privacy.epsilon": 3}
RECORD = {"privacy.mode": "record", "privacy.epsilon": 3}
CODE = {"task.model": "m.py:f"}
UNLIMITED = load_config({"privacy.mode": "local", "privacy.noise-multiplier": 1}).privacy


@pytest.mark.parametrize(
    ("rules", "settings", "complaint"),
    [
        ({}, CODE, None),
        ({"approved_only": True}, {}, f"--approve {HASH}"),
        ({"approved_only": True, "approved": [HASH]}, CODE, None),
        ({"budget": 5}, {}, "requires record or local"),
        ({"budget": 5}, {**LOCAL, "privacy.mode": "central"}, "requires record or local"),
        ({"budget": 5}, RECORD, None),
        ({"budget": 5, "privacy": "local"}, RECORD, "requires local"),
        ({"max_epsilon": 5}, LOCAL | CODE, "not approved"),
        ({"max_epsilon": 5, "approved": [HASH]}, LOCAL | CODE, None),
        ({"max_epsilon": 5}, {**LOCAL, "strategy.name": "r.py:Rule"}, None),
        (
            {"budget": 5},
            {**LOCAL, "task.name": "fashion-mnist", "task.data": "/x"},
            "its own --data",
        ),
    ],
)
def test_which_runs_a_policy_lets_in(rules, settings, complaint):
    policy, config = Policy(**rules), load_config(settings)
    if complaint is None:
        assert policy.check(HASH, config, own_data=False) is None
    else:
        with pytest.raises(Refusal, match=complaint):
            policy.check(HASH, config, own_data=False)


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [({"budget": -1}, "--budget -1"), ({"privacy": "local"}, "--max-epsilon or --budget")],
)
def test_a_rule_that_would_protect_nothing_is_refused(rules, complaint):
    with pytest.raises(UserError, match=complaint):
        Policy().changed((), **rules)


def rounds_allowed(path, run, policy, signed=UNLIMITED):
    for done in range(100):
        try:
            charge(path, Spend(run=run, mechanism=Mechanism(2.0), steps=1), signed, policy)
        except Refusal:
            return done
    return 100


def test_a_lifetime_budget_spans_runs_and_a_limit_for_one_run_does_not(tmp_path):
    # Fifty rounds at multiplier 2 cost 20.6755.
    path, policy = tmp_path / "ledger.json", Policy(budget=20.68)
    limit = dp_accounting.get_epsilon_gaussian(2 / 20**0.5, 1e-5) + 1e-3
    assert rounds_allowed(path, "a", Policy(max_epsilon=limit)) == 20
    assert rounds_allowed(path, "b", Policy(max_epsilon=limit)) == 20
    assert rounds_allowed(path, "c", policy) == 10
    assert Ledger.read(path).epsilon(1e-5) == pytest.approx(20.6755, abs=1e-3)


def test_without_a_policy_the_server_still_cannot_pass_the_signed_epsilon(tmp_path):
    signed = load_config({"privacy.mode": "local", "privacy.epsilon": 20.68}).privacy
    assert rounds_allowed(tmp_path / "ledger.json", "a", Policy(), signed) == 50


def test_unlike_runs_add_up_to_no_less_than_the_exact_answer():
    exact, ledger = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3), Ledger()
    for run, multiplier, rate, steps in (("a", 1.1, 0.1, 100), ("b", 4.0, 1.0, 3)):
        gaussian = dp_accounting.GaussianDpEvent(multiplier)
        exact.compose(dp_accounting.PoissonSampledDpEvent(rate, gaussian), steps)
        ledger = ledger.plus(Spend(run=run, mechanism=Mechanism(multiplier, rate), steps=steps))
    assert exact.get_epsilon(1e-5) <= ledger.epsilon(1e-5) <= 1.2 * exact.get_epsilon(1e-5)


def test_a_damaged_ledger_stops_the_round_and_is_kept(tmp_path):
    (path := tmp_path / "ledger.json").write_text('{"spends": [')
    with pytest.raises(UserError, match="damaged"):
        rounds_allowed(path, "a", Policy())
    assert path.read_text() == '{"spends": ['


def test_an_owner_sees_when_the_rules_went_to_a_folder_that_no_device_uses(tmp_path, capsys):
    kit = Path(__file__).parent / "format-1" / "clinic.kit"
    with exclusive(DeviceState(tmp_path / "used").lock, "taken"):
        for folder, told in (("used", "a running device obeys"), ("other", "no device is using")):
            cli.policy(kit, budget=3, state=tmp_path / folder)
            assert f"{tmp_path / folder} ({told}" in capsys.readouterr().out
