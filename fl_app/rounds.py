"""The round loop, which simulation and deployment share."""

import time
from collections.abc import Callable

from fl_app.assessment import Assessment, assess
from fl_app.bookkeeping import round_record
from fl_app.checkpoint import Checkpoint
from fl_app.federation import NO_REPLY, Assignment, Federation
from fl_app.privacy.disclosure import redacted
from fl_app.records import Census, RoundRecord, Summary
from fl_app.run import Run
from fl_app.run_folder import RunFolder
from fl_app.tasks.task import Task
from strategies.aggregator import Outcome
from strategies.intake import Tally


def run_rounds(
    task: Task,
    federation: Federation,
    folder: RunFolder,
    on_round: Callable[[RoundRecord], None] | None = None,
    *,
    device: str = "cpu",
    census: Census | None = None,
    report: bool = True,
) -> Summary:
    """Train from where the folder stands to the end, aggregating on `device`.

    The folder gets its model, summary and report however the run ends.
    """
    with Run(task, federation, folder, device, census, report) as run:
        for number in range(run.journal.saved_round + 1, task.config.num_server_rounds + 1):
            record = _one_round(run, federation, number)
            if record is None:
                break
            if run.board:
                run.board.write(record)
            if on_round:
                on_round(record)
    return run.summary


def _one_round(run: Run, federation: Federation, number: int) -> RoundRecord | None:
    """Sample → train → admit → bound → combine → noise → server step → record."""
    config, aggregator, before = run.config, run.aggregator, run.journal.latest
    roster, started = federation.roster(), time.perf_counter()
    if run.admission.spent(roster):
        return None
    cohort = run.admission.admit(roster, number)
    last = number == config.num_server_rounds or run.admission.spent(roster)
    evaluated = last or number % config.evaluate_every == 0

    control = run.control()
    assignment = Assignment(number, before.weights, control, cohort.noise, run.journal.saved_round)
    intake = aggregator.intake(measure=evaluated and not config.private)
    tally = Tally.merged(federation.train(assignment, cohort.members, intake))

    asked = len(cohort.members)
    replied = asked - sum(rejection.reason.startswith(NO_REPLY) for rejection in tally.left_out)
    if replied < federation.quorum * asked and not aggregator.privacy:
        outcome = Outcome(before.weights, f"no quorum: {replied} of {asked} clients replied")
    else:
        outcome = aggregator.finish(run.layout, before.weights, tally, number, len(roster))

    scores = assess(config, federation, outcome.weights, last=last) if evaluated else Assessment()
    seconds = time.perf_counter() - started
    record = round_record(run.layout, assignment, asked, tally, outcome, scores, seconds)
    record = redacted(record.model_copy(update={"epsilon": run.admission.epsilon}), config)
    results = before.position.client_results if scores.clients is None else scores.clients
    reached = {"round": number, "charges": run.admission.charges, "client_results": results}
    position = before.position.model_copy(update=reached)
    run.journal.add(record, Checkpoint(position, outcome.weights, aggregator.state()))
    return record
