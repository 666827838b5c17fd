"""Cohort training: many virtual clients through one batched computation."""

from simulation.cohort.choice import choose_trainer

__all__ = ["choose_trainer"]
