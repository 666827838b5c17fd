"""Standing between a module and the torch functions that it calls."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]


class Interception(TorchFunctionMode):
    """Within this context, every call of a torch function goes to `call` instead."""

    @abstractmethod
    def call(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of one call. Torch functions used in here are not intercepted."""

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self.call(func, args, kwargs or {})
