"""Cohort training: many virtual clients through one batched computation."""

from simulation.cohort.choice import choose_trainer
from simulation.cohort.inference import for_evaluation

__all__ = ["choose_trainer", "for_evaluation"]
