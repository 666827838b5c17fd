"""What a private run may tell, and what it must."""

from fl_app.admission import Admission
from fl_app.config import RunConfig
from fl_app.privacy.modes import clip_of
from fl_app.records import PrivacySummary, RoundRecord

NOT_PRIVATE = "NOT PRIVATE: the noise came from the seed (privacy.reproducible-noise)."

# Lists of what may be told, so that a new field stays hidden until someone decides otherwise.
_ALWAYS = {"round", "accuracy", "loss", "metrics", "evaluated_on", "epsilon", "skipped"}
_WHERE_COHORTS_ARE_PUBLIC = {"seconds", "bytes_down", "bytes_up", "voters"}


def redacted(record: RoundRecord, config: RunConfig) -> RoundRecord:
    """A round's record without anything that went round the mechanism."""
    privacy = config.privacy
    if not config.private:
        return record
    told = _ALWAYS if privacy.mode == "central" else _ALWAYS | _WHERE_COHORTS_ARE_PUBLIC
    return RoundRecord(**record.model_dump(include=told), not_private=privacy.reproducible_noise)


def guarantee(config: RunConfig, admission: Admission) -> PrivacySummary | None:
    """The terms of a private run."""
    privacy = config.privacy
    if privacy.mode == "none":
        return None
    return PrivacySummary(
        mode=privacy.mode,
        delta=privacy.delta,
        budget=privacy.epsilon,
        noise_multiplier=admission.noise_multiplier,
        clip=privacy.clip if privacy.mode == "central" else clip_of(config),
        not_private=privacy.reproducible_noise,
    )


def caveats(config: RunConfig, epsilon: float | None, *, evaluated: bool) -> list[str]:
    """What nobody should read a private run's results without."""
    if epsilon is None:
        return []
    from fl_app.privacy.planning import weaknesses  # The accountant is slow to import.

    notes = [NOT_PRIVATE] if config.privacy.reproducible_noise else []
    notes += weaknesses(epsilon, config.privacy.delta)
    if evaluated:
        notes.append("Accuracy and loss come from held-out data that is outside the guarantee.")
    else:
        notes.append(
            "Nothing here shows that the model learned: there is no test set, and a private run "
            "does not tell of clients' failures. Rehearse it on data that needs no protection."
        )
    if config.privacy.mode == "record":
        notes.append("Each client's number of examples is treated as public.")
    return notes
