"""The clients' optimiser, on tensors that hold one row a client."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fl_app.config import RunConfig

# torch's defaults, which the per-client trainer uses.
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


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
        if self.optimizer == "adamw":
            value.mul_(1 - self.rate * self.decay)
        elif self.decay:
            gradient.add_(value, alpha=self.decay)
        if not self.linear:
            mean, square = moments
            mean.lerp_(gradient, 1 - _BETA1)
            square.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
            spread = torch.div(square, 1 - _BETA2**number, out=gradient).sqrt_().add_(_EPSILON)
            value.addcdiv_(mean, spread.mul_(1 - _BETA1**number), value=-self.rate)
        elif self.momentum:
            torch.add(gradient, moments[0], alpha=self.momentum, out=moments[0])
            value.add_(moments[0], alpha=-self.rate)
        else:
            value.add_(gradient, alpha=-self.rate)
        if correction is not None:
            value.add_(correction, alpha=-self.rate)
