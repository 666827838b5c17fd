"""Opening a run where its folder stands, and closing it however it ends."""

import itertools
import logging
from contextlib import suppress
from types import TracebackType
from typing import Self

import psutil
import torch
from torch import Tensor

from fl_app import sampling
from fl_app.admission import Admission
from fl_app.bookkeeping import totals
from fl_app.checkpoint import Checkpoint, Position, to_bytes
from fl_app.composition import build_aggregator
from fl_app.config import to_settings
from fl_app.config.relevance import idle_settings
from fl_app.errors import ConfigError, UserError, describe
from fl_app.federation import Federation
from fl_app.journal import Journal
from fl_app.privacy import disclosure
from fl_app.records import Census, Status, Summary
from fl_app.run_folder import LEDGER, MODEL, SUMMARY, RunFolder, read_records
from fl_app.storage import write_whole
from fl_app.tasks.catalogue import build_model, layout_of
from fl_app.tasks.task import Task

log = logging.getLogger(__name__)


class Run:
    """The server's model, stages, budget and journal. Leaving its block writes the results."""

    summary: Summary

    def __init__(
        self,
        task: Task,
        federation: Federation,
        folder: RunFolder,
        device: str,
        census: Census | None,
        report: bool,
    ) -> None:
        self.config, self._path = task.config, folder.path
        self._census, self._report, self._files = census, report, task.files()
        self._model = build_model(task).to(device)
        self.layout = layout_of(self._model, self.config)
        self._clients = len(federation.roster())

        first = {name: t.clone() for name, t in self.layout.tensors(self._model).items()}
        # A private round that is lost has been paid for.
        every_round = self.config.private or not federation.replayable
        # Without the paths, which may be mended in `config.toml` after files have moved.
        settings = {k: v for k, v in to_settings(folder.config).items() if "/" not in str(v)}
        start = Checkpoint(Position(settings=settings), first, {})
        self.journal = Journal(folder, start, every_round=every_round)
        weights = self.journal.latest.weights
        weights |= {name: tensor.to(device) for name, tensor in weights.items()}
        self.admission = self._admission(federation)
        self.aggregator = build_aggregator(self.config, self.admission.central)
        self.aggregator.restore(self.journal.latest.state)
        self._check_memory(device)
        self.board = None
        if self.config.tensorboard:
            from fl_app.board import Board  # An optional dependency.

            self.board = Board(self._path)

    def control(self) -> Tensor | None:
        """SCAFFOLD's server variate."""
        control = self.aggregator.control
        return control.variate(self.layout.trained, self.layout.dtype) if control else None

    def __enter__(self) -> Self:
        for name, text in self._files.items():
            if not (path := self._path / name).exists():
                write_whole(path, text)
            elif path.read_bytes() != text.encode():
                raise UserError(f"{path} no longer fits the task: its data or schema has changed")
        self.journal.begin()
        for sentence in idle_settings(self.config):
            log.warning("%s", sentence)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            done = self.journal.latest.position.round == self.config.num_server_rounds
            self._close("finished" if done else "budget spent", None)
            return
        failed = isinstance(error, Exception)
        with suppress(OSError):  # On a full disk, the first error is the one to tell.
            # An error's text may quote a client's data.
            cause = describe(error) if failed and not self.config.private else None
            self._close("failed" if failed else "interrupted", cause)

    def _admission(self, federation: Federation) -> Admission:
        config = self.config
        if not config.private:
            return Admission(config)
        # The accountant is slow to import.
        from fl_app.privacy.budgets import CentralBudget, ClientBudgets
        from fl_app.privacy.ledger import Ledger

        ledger = Ledger(self._path / LEDGER)
        recorded = sum(1 for _ in read_records(self._path))
        past = ledger.read(at_least=max(self.journal.latest.position.charges, recorded))
        if config.privacy.reproducible_noise:
            log.warning(disclosure.NOT_PRIVATE)
        if config.privacy.mode == "central":
            return CentralBudget(config, ledger, past, self._clients)
        return ClientBudgets(config, ledger, past, federation.size)

    def _check_memory(self, device: str) -> None:
        if self.aggregator.mean is not None:
            return
        cohort = sampling.cohort_size(self._clients, self.config.fraction_train)
        needed = cohort * self.layout.size * self.layout.dtype.itemsize
        on_cpu = device == "cpu"
        free = psutil.virtual_memory().available if on_cpu else torch.cuda.mem_get_info()[0]
        if needed > free / 2:  # Updates are held twice on their way from the clients.
            raise ConfigError(
                f"strategy.name = {self.config.strategy.name}: it needs all {cohort:,} updates at "
                f"once, {2 * needed / 1e9:,.1f} GB with their copies, and {free / 1e9:,.1f} GB is "
                "free; lower fraction-train, or use fedavg"
            )

    def _close(self, status: Status, error: str | None) -> None:
        if self.board:
            self.board.close()
        self.journal.save()
        latest, config, epsilon = self.journal.latest, self.config, self.admission.epsilon
        self.layout.load(self._model, latest.weights)
        write_whole(self._path / MODEL, to_bytes(self._model.state_dict()))
        found = totals(itertools.islice(read_records(self._path), latest.position.round))
        self.summary = Summary(
            **found,
            status=status,
            error=error,
            epsilon=epsilon,
            privacy=disclosure.guarantee(config, self.admission),
            notes=disclosure.caveats(config, epsilon, evaluated="evaluated_on" in found),
            clients=None if config.privacy.mode == "central" else self._clients,
            parameters=self.layout.trained,
            model_bytes=self.layout.nbytes,
            client_results=latest.position.client_results,
            census=self._census,
        )
        write_whole(self._path / SUMMARY, self.summary.model_dump_json(indent=2) + "\n")
        if self._report:
            from fl_app.report import write_report  # The plotting library is slow to import.

            write_report(self._path)
