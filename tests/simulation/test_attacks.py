"""Each kind of trouble, on clients whose honest updates are known."""

import numpy as np
import pytest

from fl_app.config import load_config
from simulation import attacks

OPTIMA = np.array([2.0, 4.0, 7.0, 11.0, 16.0])
HOSTILE = attacks.attackers(load_config({"attack.name": "nan", "attack.fraction": 0.4}), 5)
JUMP = "train.learning-rate=1 num-server-rounds=1 attack.fraction=0.4"
HONEST, OWN = (OPTIMA - 1)[~HOSTILE], (OPTIMA - 1)[HOSTILE]


@pytest.mark.parametrize(
    ("attack", "update"),
    [
        ("sign-flip", np.mean([*HONEST, *(-3 * OWN)])),
        ("label-flip", np.mean([*HONEST, *(-OWN - 2)])),
        ("alie", HONEST.mean() - 0.4 * 3 * HONEST.std()),
        ("ipm", (0.6 - 0.4 * 3) * HONEST.mean()),
        ("lying-count", np.average([*HONEST, *OWN], weights=[1, 1, 1, 3, 3])),
        ("nan", HONEST.mean()),
    ],
)
def test_an_attack_moves_fedavg_as_defined(run, scalar, attack, update):
    task = scalar("Quadratic", *([x] for x in OPTIMA))
    result = run(task, JUMP, f"attack.name={attack} attack.scale=3")
    assert result.model.theta.item() == pytest.approx(1 + update)


def test_a_small_federation_still_has_an_attacker(run, scalar):
    result = run(scalar("Quadratic", [1], [1]), "num-server-rounds=1 attack.name=nan")
    assert len(result.history[0].left_out) == 1


def test_gaussian_attackers_send_noise_of_the_given_size(run):
    result = run("num-supernodes=4 num-server-rounds=1 attack.name=gaussian attack.fraction=1")
    assert result.model[3].weight.std().item() == pytest.approx(1 / 2, rel=0.15)
    assert result.history[0].drift == pytest.approx(result.summary.parameters**0.5, rel=0.02)


def test_flipping_every_label_teaches_the_mirror_image(run):
    result = run("num-server-rounds=10 attack.name=label-flip attack.fraction=1")
    images, labels = result.task.server_data().tensors
    assert (result.model(images).argmax(1) == 9 - labels).double().mean() > 0.7


def test_dropouts_and_empty_clients_are_left_out_at_their_rates(run, scalar):
    task = scalar("Quadratic", *[[1]] * 40)
    history = run(task, "num-server-rounds=10 attack.dropouts=0.25 attack.empty=0.5").history
    left_out = [(left.reason, left.client) for record in history for left in record.left_out]
    assert len({client for reason, client in left_out if reason == "no examples"}) == 20
    assert sum(reason.startswith("no reply") for reason, _ in left_out) == pytest.approx(
        100, abs=25
    )


def test_a_straggler_takes_only_some_of_its_steps(run, scalar):
    settings = "train.epochs=10 train.learning-rate=1 attack.stragglers=0.5"
    history = run(scalar("Linear", [-1]), settings).history
    steps = np.diff([record.metrics["theta"] for record in history]).round().tolist()
    assert set(steps) <= set(range(1, 11))
    assert 15 < steps.count(10) < 40
