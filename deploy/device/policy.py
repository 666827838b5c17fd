"""The rules of a device's owner, which hold whatever the operator signs."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError

from deploy.storage import Stored
from fl_app.config import RunConfig
from fl_app.config.schema import is_user_code
from fl_app.errors import UserError
from fl_app.messaging.refusal import Refusal

_Epsilon = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def ships_code(config: RunConfig) -> bool:
    """Whether a device would run more than the installed app. A rule runs on the server alone."""
    return is_user_code(config.task.name) or is_user_code(config.task.model)


class NotApproved(Refusal):
    """The owner has yet to approve a bundle."""


class Policy(Stored):
    """By default there are no rules, and the operator's signature is enough."""

    approved_only: bool = False
    approved: tuple[Annotated[str, Field(pattern="^[0-9a-f]{64}$")], ...] = ()
    """Bundles, by SHA-256."""
    privacy: Literal["record", "local"] = "record"
    """The weakest mode that counts, once a limit is set. `local` also protects each example."""
    max_epsilon: _Epsilon | None = None
    """The most that one run may spend."""
    budget: _Epsilon | None = None
    """The most that all runs together may spend."""
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5

    @property
    def protects(self) -> bool:
        """Whether the owner has set a limit on ε."""
        return self.max_epsilon is not None or self.budget is not None

    def changed(self, approve: Sequence[str], **rules: object) -> Self:
        """The policy with more approved bundles, and with each rule that is not None."""
        given = {name: value for name, value in rules.items() if value is not None}
        approved = tuple(dict.fromkeys([*self.approved, *map(str.lower, approve)]))
        try:
            policy = self.model_validate(self.model_dump() | given | {"approved": approved})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0]).replace("_", "-").replace("approved", "approve")
            raise UserError(f"--{name} {problem['input']}: {problem['msg']}") from None
        if given.keys() & {"privacy", "delta"} and not policy.protects:
            raise UserError("any noise at all would pass; give --max-epsilon or --budget too")
        return policy

    def check(self, bundle: str, config: RunConfig, *, own_data: bool) -> None:
        """Refuse a run that the rules do not allow. The ledger checks ε, round by round."""
        modes = dict.fromkeys([self.privacy, "local"])
        if self.protects and config.privacy.mode not in modes:
            raise Refusal(
                f"privacy.mode = {config.privacy.mode}: the device's owner requires "
                + " or ".join(modes)
            )
        needs_approval = self.approved_only or (self.protects and ships_code(config))
        if needs_approval and bundle not in self.approved:
            raise NotApproved(
                f"the device's owner has not approved this bundle; they can read it in the "
                f"device's state folder, and run `fl-deploy policy KIT --approve {bundle}`"
            )
        if (self.approved_only or self.protects) and config.task.data and not own_data:
            raise Refusal("task.data: a device with a policy reads only the path of its own --data")

    def describe(self) -> list[str]:
        """The rules, a line each."""
        lines = ["runs any bundle that its operator signs"]
        if self.approved_only:
            lines = ["runs approved bundles only"]
        elif self.protects:
            lines = ["runs the installed app, and approved bundles"]
        lines += [f"approved: {bundle}" for bundle in self.approved]
        if self.protects:
            lines.append(f"least privacy: {self.privacy}, at δ = {self.delta:g}")
        limits = {"most ε in one run": self.max_epsilon, "lifetime budget of ε": self.budget}
        return lines + [f"{name}: {limit:g}" for name, limit in limits.items() if limit]
