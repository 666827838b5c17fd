"""What each feature adds to a round of device-mlp, through `flower-simulation`.

python benchmarks/features.py [FEATURE ...]
"""

import sys

import simulators
from workloads import WORKLOADS

NOISE = {"privacy.noise-multiplier": 1.0, "privacy.clip": 1.0}
FEATURES = {
    "plain": {},
    "evaluation": {"evaluate-every": 1},
    "federated-evaluation": {"evaluate-every": 1, "fraction-evaluate": 0.1},
    "momentum": {"train.momentum": 0.9, "train.weight-decay": 1e-5, "train.learning-rate": 0.01},
    "adam": {"train.optimizer": "adam", "train.learning-rate": 0.001},
    "fedprox": {"strategy.name": "fedprox"},
    "scaffold": {"strategy.name": "scaffold"},
    "trimmed-mean": {"strategy.name": "trimmed-mean"},
    "multi-krum": {"strategy.name": "multi-krum"},
    "sign-flip": {"attack.name": "sign-flip", "attack.scale": 1},
    "central": {"privacy.mode": "central", **NOISE},
    "local": {"privacy.mode": "local", **NOISE, "privacy.clip": 0.01},
    "record": {"privacy.mode": "record", **NOISE},
    "per-client": {"train.trainer": "per-client"},
}
ROUNDS = 12


def main():
    settings, plain = WORKLOADS["device-mlp"].settings(), None
    print("| Feature | Seconds a round | Against plain |")
    print("|---" * 3 + "|")
    for name in dict.fromkeys(["plain", *(sys.argv[1:] or FEATURES)]):
        seconds = simulators.ours(settings | FEATURES[name], ROUNDS if plain else 4 * ROUNDS).round
        plain = plain or seconds
        print(f"| {name} | {seconds:.3f} | {seconds / plain:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
