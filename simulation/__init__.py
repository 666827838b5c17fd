"""Virtual clients: Ray and inline back ends, cohort training, attacks and comparisons."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simulation.api import Result, simulate

__all__ = ["Result", "simulate"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from simulation import api  # It brings torch, which `--help` must not wait for.

    return getattr(api, name)
