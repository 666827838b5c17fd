"""A grid of runs that differ in a few settings, and one report of them all."""
