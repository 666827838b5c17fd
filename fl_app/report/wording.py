"""Numbers and settings in words, the same in every output."""

from collections.abc import Mapping
from decimal import ROUND_CEILING, Context
from pathlib import PurePath

from fl_app.config import Scalar
from fl_app.config.schema import is_user_code

MISSING = "–"

MEANINGS = {
    "strategy.name": {
        "fedavg": "the mean of the updates, weighted by example counts",
        "fedprox": "fedavg, with each client pulled towards the global model as it trains",
        "scaffold": "fedavg, with each client's drift corrected by a control variate",
        "trimmed-mean": "for each weight, the mean without the highest and lowest values",
        "median": "for each weight, the median value",
        "krum": "the one update that lies closest to its neighbours",
        "multi-krum": "the mean of the updates that lie closest to their neighbours",
        "bulyan": "Krum picks updates, and a trimmed mean combines them",
        "geometric-median": "the point with the least summed distance to the updates",
        "centered-clipping": "the mean, with each update's pull from the last result bounded",
    },
    "strategy.mixing": {
        "bucketing": "updates are first averaged in small random groups",
        "nearest": "each update is first replaced by the mean of those nearest to it",
    },
    "attack.name": {
        "none": "no client attacks",
        "sign-flip": "attackers send their update reversed and enlarged",
        "gaussian": "attackers send random noise",
        "label-flip": "attackers train on wrong labels",
        "alie": "“a little is enough”: attackers agree on a shift small enough to look honest",
        "ipm": "inner-product manipulation: attackers agree to send the honest mean reversed",
        "lying-count": "attackers claim far more examples than they have",
        "nan": "attackers send updates full of NaN",
    },
    "privacy.mode": {
        "none": "no differential privacy",
        "central": "the server adds noise that hides each client from users of the model",
        "local": "each client adds noise that hides its data from the server too",
        "record": "each client trains with noise that hides each single example",
    },
}
"""What the values of some keys mean, for a reader who did not run them."""


def percent(share: float | None) -> str:
    """A share, such as an accuracy."""
    return MISSING if share is None else f"{share:.1%}"


def number(value: float | None) -> str:
    """A measurement, to four figures."""
    return MISSING if value is None else f"{value:.4g}"


def bound(value: float | None) -> str:
    """An ε or a δ, to four figures. It is rounded up, so that it stays true."""
    if value is None:
        return MISSING
    return number(float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(f"{value:.12g}")))


def counted(count: int, noun: str) -> str:
    """`1 round`, `2,000 rounds`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spelled(settings: Mapping[str, Scalar]) -> str:
    """Settings as `key = value, ...`."""
    return ", ".join(f"{key} = {spelling(value)}" for key, value in settings.items())


def spelling(value: Scalar) -> str:
    """One setting's value, as TOML has it."""
    return str(value).lower() if isinstance(value, bool) else str(value) or "unset"


def short(name: str) -> str:
    """`task.py:Name` without its folders; a built-in name as it is."""
    return PurePath(name).name


def model_name(task: str, model: str) -> str | None:
    """What `task.model` names, or None where a user's task builds a model of its own."""
    return None if is_user_code(task) and not is_user_code(model) else short(model)
