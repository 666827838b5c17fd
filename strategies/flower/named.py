"""The rules and optimisers as strategies, under their papers' names.

Each also takes the keyword arguments of Flower's `FedAvg`, and `optimizer` unless it is named for
one.
"""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from strategies import optimizers, rules, scaffold
from strategies.aggregator import Aggregator
from strategies.flower.arrays import decode, encode
from strategies.flower.strategy import RuleStrategy
from strategies.layout import Layout


class FedAvg(RuleStrategy):
    """The mean weighted by clients' example counts, each capped at `max_weight`."""

    def __init__(self, *args: Any, max_weight: float | None = None, **kwargs: Any) -> None:
        super().__init__(rules.Mean(max_weight), *args, **kwargs)


class TrimmedMean(RuleStrategy):
    """The mean of each coordinate, without `max(1, floor(trim × voters))` at each end."""

    def __init__(self, trim: float = 0.2, **kwargs: Any) -> None:
        super().__init__(rules.TrimmedMean(trim), **kwargs)


class Median(RuleStrategy):
    """The median of each coordinate."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(rules.Median(), **kwargs)


class MultiKrum(RuleStrategy):
    """The mean of the `select` updates closest to their neighbours."""

    def __init__(
        self, attackers: int | None = None, select: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(rules.MultiKrum(attackers, select), **kwargs)


class Krum(MultiKrum):
    """The one update closest to its neighbours."""

    def __init__(self, attackers: int | None = None, **kwargs: Any) -> None:
        super().__init__(attackers, 1, **kwargs)


class Bulyan(RuleStrategy):
    """Repeated Krum, then the mean of the values nearest each coordinate's median."""

    def __init__(self, attackers: int | None = None, **kwargs: Any) -> None:
        super().__init__(rules.Bulyan(attackers), **kwargs)


class GeometricMedian(RuleStrategy):
    """The point with the least summed distance to the updates."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(rules.GeometricMedian(), **kwargs)


class CenteredClipping(RuleStrategy):
    """The mean of the updates, clipped to `radius` about the last round's result."""

    def __init__(self, radius: float | None = None, **kwargs: Any) -> None:
        super().__init__(rules.CenteredClipping(radius), **kwargs)


class FedAvgM(FedAvg):
    """FedAvg with momentum on the server."""

    def __init__(self, learning_rate: float = 1.0, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(optimizer=optimizers.Sgd(learning_rate, momentum), **kwargs)


class FedAdam(FedAvg):
    """FedAvg with Adam on the server."""

    def __init__(self, learning_rate: float = 0.01, **kwargs: Any) -> None:
        super().__init__(optimizer=optimizers.Adam(learning_rate), **kwargs)


class FedYogi(FedAvg):
    """FedAvg with Yogi on the server."""

    def __init__(self, learning_rate: float = 0.01, **kwargs: Any) -> None:
        super().__init__(optimizer=optimizers.Yogi(learning_rate), **kwargs)


class FedAdagrad(FedAvg):
    """FedAvg with Adagrad on the server."""

    def __init__(self, learning_rate: float = 0.1, **kwargs: Any) -> None:
        super().__init__(optimizer=optimizers.Adagrad(learning_rate), **kwargs)


class FedProx(FedAvg):
    """FedAvg that sends `proximal-mu` in the config, for clients to add the proximal term."""

    def __init__(self, proximal_mu: float = 0.01, **kwargs: Any) -> None:
        if not proximal_mu >= 0:
            raise ValueError(f"proximal_mu = {proximal_mu}: must be at least 0")
        super().__init__(**kwargs)
        self.proximal_mu = proximal_mu

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["proximal-mu"] = self.proximal_mu
        return super().configure_train(server_round, arrays, config, grid)


class Scaffold(FedAvg):
    """FedAvg that also sends the server's control variate `c`, as the array record `control`.

    A client trains by SGD on the schedule given here, and after each step also moves by
    `−learning_rate × (c − c_i)`. It then keeps `c_i − c + (global − trained) / (steps ×
    learning_rate)` as its `c_i`, and replies as under FedAvg.
    """

    def __init__(self, epochs: int, batch_size: int, learning_rate: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.control = scaffold.ServerControl(scaffold.Scaffold(epochs, batch_size, learning_rate))
        plain = self.aggregator
        self.aggregator = Aggregator(plain.rule, plain.optimizer, control=self.control)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._population = len(list(grid.get_node_ids()))
        layout = Layout.of_weights(decode(arrays))
        control = encode(layout.split(self.control.variate(layout.trained, layout.dtype)))
        for message in messages:
            message.content["control"] = control
        return messages

    @property
    def _needs_model(self) -> bool:
        return True
