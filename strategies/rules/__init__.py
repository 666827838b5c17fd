"""Combining rules: each turns a cohort's updates into one."""

from strategies.rules.bulyan import Bulyan
from strategies.rules.centered_clipping import CenteredClipping
from strategies.rules.geometric_median import GeometricMedian
from strategies.rules.krum import MultiKrum
from strategies.rules.mean import Mean
from strategies.rules.mixing import Bucketing, NearestMixing
from strategies.rules.rule import Rule
from strategies.rules.trimmed_mean import Median, TrimmedMean

__all__ = [
    "Bucketing",
    "Bulyan",
    "CenteredClipping",
    "GeometricMedian",
    "Mean",
    "Median",
    "MultiKrum",
    "NearestMixing",
    "Rule",
    "TrimmedMean",
]
