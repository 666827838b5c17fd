"""The traffic of a planned run, against that of bringing all the data to one place."""

from dataclasses import dataclass

from rich.filesize import decimal

from fl_app.config import RunConfig

FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Traffic:
    """The tensors that training sends if every sampled client answers, in bytes."""

    model: int
    control: int
    """SCAFFOLD's variate, which goes down with the model."""
    cohort: float
    """Clients in a round. Under central privacy that is an expectation."""
    rounds: int
    participations: float

    @property
    def each_round(self) -> int:
        return round(self.cohort * (2 * self.model + self.control))

    @property
    def down(self) -> int:
        return round(self.participations * (self.model + self.control))

    @property
    def up(self) -> int:
        return round(self.participations * self.model)


def plan_traffic(config: RunConfig, clients: int, model: int, trained: int) -> Traffic:
    """For a model of so many bytes, whose `trained` parameters are so many as a flat vector."""
    from fl_app.sampling import cohort_size  # It brings torch, which reports do not wait for.

    privacy, rounds = config.privacy, config.num_server_rounds
    cohort: float = cohort_size(clients, config.fraction_train)
    if privacy.mode == "central":
        cohort = clients * config.fraction_train
    participations = min(cohort * rounds, clients * (privacy.max_participations or rounds))
    control = trained if config.strategy.name == "scaffold" else 0
    return Traffic(model, control, cohort, rounds, participations)


def against_raw_data(traffic: int, raw: int) -> str:
    """A sentence that compares the two."""
    times = max(traffic, raw) / max(1, min(traffic, raw))
    ratio = f"{times:,.0f}" if times >= 100 else f"{times:.3g}"
    verdict = f"{ratio} times {'less' if traffic < raw else 'more'}" if ratio != "1" else "as much"
    return f"Centralising the data would take {decimal(raw)}: federated training sends {verdict}."
