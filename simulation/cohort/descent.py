"""The clients' optimiser, on tensors that hold one row a client."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fl_app.config import RunConfig

# torch's defaults, which the per-client trainer uses.
_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
}


@dataclass(frozen=True)
class Descent:
    """SGD, Adam or AdamW as torch defines them, with FedProx's pull and SCAFFOLD's correction."""

    rate: float
    optimizer: str = "sgd"
    momentum: float = 0.0
    decay: float = 0.0
    proximal: float = 0.0

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """The optimiser that a config asks for."""
        train, mu = config.train, config.strategy.proximal
        return cls(train.learning_rate, train.optimizer, train.momentum, train.weight_decay, mu)

    @property
    def linear(self) -> bool:
        """Whether the result is a fixed linear mix of the first weights and the gradients."""
        return self.optimizer == "sgd"

    @property
    def plain(self) -> bool:
        """Whether a step is just `-rate * gradient`."""
        return self == Descent(self.rate)

    def moments(self, like: Tensor) -> Tensor:
        """The optimiser's first state for `like`, as `[moments, *like.shape]` with its strides."""
        count = int(self.momentum > 0) if self.linear else 2
        strides = (like.numel(), *like.stride())
        return like.new_empty_strided((count, *like.shape), strides).zero_()

    def step(
        self,
        value: Tensor,
        gradient: Tensor,
        origin: Tensor,
        moments: Tensor,
        number: int | Tensor,
        correction: Tensor | None = None,
    ) -> None:
        """Take step `number`, counted from 1, in place. It overwrites `gradient`."""
        if self.proximal:
            gradient.add_(value - origin, alpha=self.proximal)
        if self.linear:
            if self.decay:
                gradient.add_(value, alpha=self.decay)
            if self.momentum:
                gradient = torch.add(gradient, moments[0], alpha=self.momentum, out=moments[0])
            value.add_(gradient, alpha=-self.rate)
        else:
            self._adam(value, gradient, moments, torch.as_tensor(number, dtype=torch.float32))
        if correction is not None:
            value.add_(correction, alpha=-self.rate)

    def _adam(self, value: Tensor, gradient: Tensor, moments: Tensor, number: Tensor) -> None:
        if gradient.stride() != value.stride():  # The kernel pairs numbers by their addresses.
            gradient = torch.empty_like(value).copy_(gradient)
        kernel = torch._fused_adamw_ if self.optimizer == "adamw" else torch._fused_adam_
        tensors = [value], [gradient], [moments[0]], [moments[1]], list[Tensor](), [number]
        kernel(*tensors, lr=self.rate, weight_decay=self.decay, **_ADAM)
