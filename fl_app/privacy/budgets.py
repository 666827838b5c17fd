"""Keeping a run within its ε: one account under `central`, and one a client otherwise."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fl_app import sampling
from fl_app.admission import Admission, Cohort
from fl_app.config import RunConfig
from fl_app.privacy.ledger import Charge, Ledger, Use
from fl_app.privacy.modes import client_mechanism, noise_of
from fl_app.privacy.planning import calibrated
from strategies.privacy.accountant import Accountant, Mechanism
from strategies.privacy.central import CentralPrivacy


class _Budget(Admission):
    def __init__(self, config: RunConfig, ledger: Ledger) -> None:
        super().__init__(config)
        self.ledger, self.privacy = ledger, config.privacy

    @property
    def epsilon(self) -> float:
        return self.ledger.epsilon

    @property
    def charges(self) -> int:
        return self.ledger.charges

    def _calibrated(self, rate: float, steps: int) -> float:
        assert self.privacy.epsilon is not None
        return calibrated(self.privacy.epsilon, rate, steps, self.privacy.delta)


class CentralBudget(_Budget):
    """Every round is one Poisson-sampled Gaussian mechanism, whoever replies."""

    central: CentralPrivacy

    def __init__(
        self, config: RunConfig, ledger: Ledger, past: Sequence[Charge], clients: int
    ) -> None:
        super().__init__(config, ledger)
        privacy, rate, rounds = config.privacy, config.fraction_train, config.num_server_rounds
        if past:
            multiplier, population = past[0].uses[0].noise_multiplier, past[0].population
        else:
            multiplier = privacy.noise_multiplier or self._calibrated(rate, rounds)
            population = privacy.population or config.num_supernodes
        self.noise_multiplier, self._population = multiplier, population or clients
        noise = noise_of(config)
        self.central = CentralPrivacy(multiplier, rate, self._population, privacy.clip, noise)
        self._use = Use(noise_multiplier=multiplier, rate=rate, steps=1)
        self._accountant = Accountant(Mechanism(multiplier, rate), rounds, privacy.delta)
        self._next = self._accountant.epsilon(ledger.charges + 1)

    def spent(self, roster: Sequence[str]) -> bool:
        return self.privacy.epsilon is not None and self._next > self.privacy.epsilon

    def admit(self, roster: Sequence[str], round_number: int) -> Cohort:
        self.ledger.add(
            Charge(
                round=round_number,
                epsilon=self._next,
                uses=[self._use],
                population=self._population,
            )
        )
        self._next = self._accountant.epsilon(self.charges + 1)
        return Cohort(self.central.sample(len(roster), round_number))


@dataclass(frozen=True)
class _Account:
    """A client's steps so far. Should its data change size, all count at the highest rate."""

    noise_multiplier: float
    rate: float = 0.0
    steps: int = 0
    rounds: int = 0

    def after(self, rate: float, steps: int) -> "_Account":
        rate, steps = max(self.rate, rate), self.steps + steps
        return _Account(self.noise_multiplier, rate, steps, self.rounds + 1)


class ClientBudgets(_Budget):
    """Under `local` and `record`. A client retires when another round would overspend."""

    def __init__(
        self,
        config: RunConfig,
        ledger: Ledger,
        past: Sequence[Charge],
        size: Callable[[int], int],
    ) -> None:
        super().__init__(config, ledger)
        self._size = size if self.privacy.mode == "record" else lambda _: 1
        self._rounds = self.privacy.max_participations or config.num_server_rounds
        self._accounts: dict[str, _Account] = {}
        self._retired: set[str] = set()
        self._spend = functools.cache(self._new_spend)  # An accountant is slow to set up.
        if self.privacy.noise_multiplier or self.privacy.mode == "local":
            self.noise_multiplier = self._multiplier(1)
        for charge in past:
            self._enter(charge.uses)

    def spent(self, roster: Sequence[str]) -> bool:
        return 0 < len(roster) <= len(self._retired) and self._retired.issuperset(roster)

    def admit(self, roster: Sequence[str], round_number: int) -> Cohort:
        drawn = sampling.sample(
            len(roster),
            sampling.cohort_size(len(roster), self.config.fraction_train),
            ("cohort", self.config.seed, round_number),
            lambda client: roster[client] in self._retired,
            len(self._retired),
        )
        groups: dict[tuple[float, float, int], list[str]] = defaultdict(list)
        members, noise, worst = [], {}, self.epsilon
        for client in drawn:
            name, examples = roster[client], self._size(client)
            if not examples:  # Under `record`, where that is public.
                self._retired.add(name)
                continue
            account = self._accounts.get(name) or _Account(self._multiplier(examples))
            mechanism, steps = client_mechanism(self.config, account.noise_multiplier, examples)
            if not self._allowed(after := account.after(mechanism.rate, steps)):
                self._retired.add(name)
                continue
            members.append(client)
            noise[name], worst = account.noise_multiplier, max(worst, self._epsilon(after))
            groups[account.noise_multiplier, mechanism.rate, steps].append(name)
        uses = [
            Use(noise_multiplier=multiplier, rate=rate, steps=steps, clients=names)
            for (multiplier, rate, steps), names in groups.items()
        ]
        self.ledger.add(Charge(round=round_number, epsilon=worst, uses=uses))
        self._enter(uses)
        return Cohort(members, noise)

    def _multiplier(self, examples: int) -> float:
        if self.privacy.noise_multiplier:
            return self.privacy.noise_multiplier
        unit, steps = client_mechanism(self.config, 1.0, examples)
        return self._calibrated(unit.rate, steps * self._rounds) / unit.multiplier

    def _enter(self, uses: Sequence[Use]) -> None:
        for use in uses:
            for name in use.clients:
                account = self._accounts.get(name) or _Account(use.noise_multiplier)
                account = self._accounts[name] = account.after(use.rate, use.steps)
                if not self._allowed(account.after(use.rate, use.steps)):
                    self._retired.add(name)

    def _allowed(self, account: _Account) -> bool:
        cap, budget = self.privacy.max_participations, self.privacy.epsilon
        if cap is not None and account.rounds > cap:
            return False
        return budget is None or self._epsilon(account) <= budget

    def _epsilon(self, account: _Account) -> float:
        multiplier = client_mechanism(self.config, account.noise_multiplier, 1)[0].multiplier
        horizon = account.steps // account.rounds * self._rounds
        return self._spend(Mechanism(multiplier, account.rate), horizon)(account.steps)

    def _new_spend(self, mechanism: Mechanism, horizon: int) -> Callable[[int], float]:
        return functools.cache(Accountant(mechanism, horizon, self.privacy.delta).epsilon)
