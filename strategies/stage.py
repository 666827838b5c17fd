"""What every stateful stage of a round has in common."""

from collections.abc import Mapping
from types import MappingProxyType

from torch import Tensor


class Stage:
    """A step of the round whose whole memory is `state`, so that saving a run is saving those.

    A stage replaces its `state` and never changes it in place: a round can then be undone.
    """

    state: Mapping[str, Tensor] = MappingProxyType({})
