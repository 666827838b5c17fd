"""Running anyone's Flower app, unmodified, on virtual nodes."""

from simulation.foreign.runner import run_app

__all__ = ["run_app"]
