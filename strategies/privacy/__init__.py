"""Differential privacy: clipping, noise, the central mechanism and the accountant."""
