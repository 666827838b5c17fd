"""Server optimisers, which take the combined update as a descent direction (Reddi et al. 2021)."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from strategies.stage import Stage


class ServerOptimizer(Stage):
    """Turns the combined update of the trained parameters into the model's step."""

    def __init__(self, learning_rate: float, momentum: float) -> None:
        if not (0 < learning_rate < math.inf and 0 <= momentum < 1):
            raise ValueError("the learning rate must be above 0, and the momentum in [0, 1)")
        self.learning_rate, self.momentum = learning_rate, momentum

    @abstractmethod
    def step(self, update: Tensor) -> Tensor:
        """The step to add to the parameters."""

    def _recall(self, name: str, like: Tensor) -> Tensor:
        return self.state[name].to(like.device) if name in self.state else torch.zeros_like(like)


class Sgd(ServerOptimizer):
    """The update itself, scaled. With momentum, this is FedAvgM (Hsu et al. 2019)."""

    def __init__(self, learning_rate: float = 1.0, momentum: float = 0.0) -> None:
        super().__init__(learning_rate, momentum)

    def step(self, update: Tensor) -> Tensor:
        if self.momentum:
            update = update + self.momentum * self._recall("velocity", update)
            self.state = {"velocity": update}
        return update if self.learning_rate == 1 else self.learning_rate * update


class _Adaptive(ServerOptimizer):
    def __init__(
        self,
        learning_rate: float = 0.01,
        momentum: float = 0.9,
        beta2: float = 0.99,
        tau: float = 1e-3,
    ) -> None:
        super().__init__(learning_rate, momentum)
        if not (tau > 0 and 0 <= beta2 < 1):
            raise ValueError("tau must be above 0, and beta2 in [0, 1)")
        self.beta2, self.tau = beta2, tau

    @abstractmethod
    def _second_moment(self, second: Tensor, square: Tensor) -> Tensor: ...

    def _biases(self, steps: int) -> tuple[float, float]:
        """What the two moments are divided by."""
        return 1.0, 1.0

    def step(self, update: Tensor) -> Tensor:
        first = self._recall("first", update).lerp(update, 1 - self.momentum)
        second = self._second_moment(self._recall("second", update), update.square())
        steps = int(self.state.get("steps", 0)) + 1
        self.state = {"first": first, "second": second, "steps": torch.tensor(steps)}
        first_bias, second_bias = self._biases(steps)
        scale = second.sqrt() / math.sqrt(second_bias) + self.tau
        return self.learning_rate / first_bias * first / scale


class Adam(_Adaptive):
    """Adam with its bias correction, as in torch."""

    def _second_moment(self, second: Tensor, square: Tensor) -> Tensor:
        return second.lerp(square, 1 - self.beta2)

    def _biases(self, steps: int) -> tuple[float, float]:
        return 1 - self.momentum**steps, 1 - self.beta2**steps


class Yogi(_Adaptive):
    """Adam's relative whose second moment changes by addition, and so never falls fast."""

    def _second_moment(self, second: Tensor, square: Tensor) -> Tensor:
        return second - (1 - self.beta2) * square * (second - square).sign()


class Adagrad(_Adaptive):
    """Divides by the root of all the squared updates so far."""

    def __init__(
        self, learning_rate: float = 0.1, momentum: float = 0.0, tau: float = 1e-3
    ) -> None:
        super().__init__(learning_rate, momentum, tau=tau)

    def _second_moment(self, second: Tensor, square: Tensor) -> Tensor:
        return second + square
