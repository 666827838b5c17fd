"""What the server does with updates: small stages, and the same as Flower strategies."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strategies.flower.named import (
        Bulyan,
        CenteredClipping,
        FedAdagrad,
        FedAdam,
        FedAvg,
        FedAvgM,
        FedProx,
        FedYogi,
        GeometricMedian,
        Krum,
        Median,
        MultiKrum,
        Scaffold,
        TrimmedMean,
    )
    from strategies.flower.private import DPFedAvg
    from strategies.flower.strategy import RuleStrategy
    from strategies.rules.rule import Rule
    from strategies.updates import Updates

__all__ = [
    "Bulyan",
    "CenteredClipping",
    "DPFedAvg",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedProx",
    "FedYogi",
    "GeometricMedian",
    "Krum",
    "Median",
    "MultiKrum",
    "Rule",
    "RuleStrategy",
    "Scaffold",
    "TrimmedMean",
    "Updates",
]
_HOMES = {
    "DPFedAvg": "flower.private",
    "Rule": "rules.rule",
    "RuleStrategy": "flower.strategy",
    "Updates": "updates",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: a simulation needs the stages, and would wait for Flower in vain.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"strategies.{_HOMES.get(name, 'flower.named')}"), name)
