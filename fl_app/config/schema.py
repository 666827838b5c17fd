"""Every setting, with its type, default and meaning: the one source of validation and help."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

TASKS = ("digits", "fashion-mnist", "table")
MODELS = ("logistic", "mlp", "cnn")
LINEAR_STRATEGIES = ("fedavg", "fedprox", "scaffold")
STRATEGIES = (
    *LINEAR_STRATEGIES,
    "trimmed-mean",
    "median",
    "krum",
    "multi-krum",
    "bulyan",
    "geometric-median",
    "centered-clipping",
)
MAX_CLIENTS = 10_000_000

Count = Annotated[int, Field(ge=1, le=10**9)]
Positive = Annotated[float, Field(gt=0, le=1e12)]
NonNegative = Annotated[float, Field(ge=0, le=1e12)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


def is_user_code(name: str) -> bool:
    """Whether a name has the form `file.py:name`."""
    path, _, attribute = name.rpartition(":")
    return path.endswith(".py") and attribute.isidentifier()


def _one_of(name: str, choices: tuple[str, ...]) -> str:
    if name in choices or is_user_code(name):
        return name
    raise ValueError(f"must be {', '.join(choices)} or file.py:name")


class Section(BaseModel):
    """A table of settings, whose keys are written with hyphens."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: object, info: ValidationInfo) -> object:
        wanted = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and wanted is not bool:
            raise ValueError("must not be true or false")
        return value


class TaskConfig(Section):
    """What is learned, and from which data."""

    name: str = "digits"
    """`digits`, `fashion-mnist`, `table`, or your own as `file.py:name`."""
    model: str = "mlp"
    """`logistic`, `mlp`, `cnn`, or a function that returns a module, as `file.py:function`."""
    data: str | None = None
    """A file or folder: the tables, the IDX files, or whatever your own task reads."""
    partition: Literal["iid", "dirichlet", "labels", "quantity"] = "dirichlet"
    """How one data set is split among clients."""
    alpha: Annotated[float, Field(ge=1e-3, le=1e6)] = 0.5
    """The concentration of `dirichlet` and `quantity`: the smaller, the more uneven."""
    labels_per_client: Count = 2
    """How many labels each client holds under `labels`."""
    examples_per_client: Count | None = None
    """Let each client draw this many examples, so that clients can outnumber the examples."""
    label: str | None = None
    """Tables: the column to predict."""
    site: str | None = None
    """Tables: the column that says which client a row of a single file belongs to."""
    schema_file: str | None = Field(default=None, alias="schema")
    """Tables: the schema file. Needed with privacy and in deployment."""
    holdout: Decay = 0.2
    """Tables: the share of each site's rows that is kept for evaluation."""
    test_data: str | None = None
    """Tables: the server's own test rows, which give a private deployment an accuracy."""

    @field_validator("name")
    @classmethod
    def _known_task(cls, name: str) -> str:
        return _one_of(name, TASKS)

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str) -> str:
        return _one_of(name, MODELS)


class TrainConfig(Section):
    """What a client does in a round."""

    epochs: Count = 1
    """Passes over the client's examples."""
    batch_size: Count = 10
    """Examples in a step."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The client's optimiser, which starts afresh each round."""
    learning_rate: Positive = 0.1
    """The client's step size."""
    momentum: Decay = 0.0
    """The momentum of `sgd`."""
    weight_decay: NonNegative = 0.0
    """The optimiser's weight decay."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. `auto` takes a GPU if there is one."""
    trainer: Literal["auto", "cohort", "per-client"] = "auto"
    """Simulation: `auto` trains many clients at once where that is valid and faster."""


class StrategyConfig(Section):
    """How the server combines updates."""

    name: str = "fedavg"
    """`fedavg`, `fedprox`, `scaffold`, `trimmed-mean`, `median`, `krum`, `multi-krum`, `bulyan`,
    `geometric-median`, `centered-clipping`, or your own rule as `file.py:Name`."""
    trim: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    """The share of voters that `trimmed-mean` drops from each end."""
    attackers: Annotated[int, Field(ge=0, le=MAX_CLIENTS)] | None = None
    """How many attackers a round Krum, Bulyan and `nearest` mixing allow for. Unset: a fifth."""
    select: Count | None = None
    """How many updates `multi-krum` averages. Unset: all but the attackers."""
    radius: Positive | None = None
    """The radius of `centered-clipping`. Unset: the median distance from the centre."""
    mixing: Literal["none", "bucketing", "nearest"] = "none"
    """Mix updates before a robust rule sees them, which helps on non-IID data."""
    bucket_size: Count = 2
    """Updates in a bucket under `bucketing`."""
    max_weight: Count | None = None
    """The most examples that any one client is weighed by, whatever it claims."""
    mu: NonNegative | None = None
    """FedProx's pull towards the global model, with any rule. Unset: 0.01 for `fedprox`, else 0."""

    @field_validator("name")
    @classmethod
    def _known_strategy(cls, name: str) -> str:
        return _one_of(name, STRATEGIES)

    @property
    def proximal(self) -> float:
        """The proximal coefficient in force."""
        default = 0.01 if self.name == "fedprox" else 0.0
        return default if self.mu is None else self.mu


class ServerConfig(Section):
    """How the combined update moves the model."""

    optimizer: Literal["sgd", "adam", "yogi", "adagrad"] = "sgd"
    """The server's optimiser. It acts on trained parameters only."""
    learning_rate: Positive | None = None
    """The server's step size. Unset: 1 for `sgd`, 0.1 for `adagrad`, else 0.01."""
    momentum: Decay | None = None
    """Momentum, or β₁. Unset: 0.9 for `adam` and `yogi`, else 0."""
    beta2: Decay = 0.99
    """The decay of the second moment in `adam` and `yogi`."""
    tau: Positive = 1e-3
    """What the adaptive optimisers add to the root of the second moment."""


class PrivacyConfig(Section):
    """Differential privacy."""

    mode: Literal["none", "central", "local", "record"] = "none"
    """Who is protected from whom."""
    epsilon: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None
    """The budget of a run and its resumes. Alone, it sets the noise."""
    noise_multiplier: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None
    """The noise's standard deviation over the clip. With `epsilon`, the run stops at the budget."""
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5
    """The δ of (ε, δ). Keep it well below one over the number of those protected."""
    clip: Annotated[float, Field(ge=1e-9, le=1e9)] | None = None
    """The bound on an update's norm, or under `record` a gradient's. Unset: adaptive under
    `central`, else 1."""
    population: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    """`central`: the public number of clients. Unset: `num-supernodes`."""
    max_participations: Count | None = None
    """`local` and `record`: the most rounds that one client takes part in. Unset: every round."""
    reproducible_noise: bool = False
    """Derive the noise from `seed`, for experiments. Such a run is NOT private."""


class AttackConfig(Section):
    """Trouble to simulate. Only `flower-simulation` accepts any."""

    name: Literal[
        "none", "sign-flip", "gaussian", "label-flip", "alie", "ipm", "lying-count", "nan"
    ] = "none"
    """What the attackers do."""
    fraction: Share = 0.1
    """The share of clients that attack."""
    scale: Positive | None = None
    """The attack's strength. Unset: each attack's own default."""
    dropouts: Share = 0.0
    """The chance that a sampled client does not reply."""
    stragglers: Share = 0.0
    """The chance that a sampled client finishes only a part of its steps."""
    empty: Share = 0.0
    """The share of clients that have no examples."""

    @property
    def active(self) -> bool:
        """Whether any trouble is switched on."""
        return self.name != "none" or bool(self.dropouts or self.stragglers or self.empty)


class RunConfig(Section):
    """The settings of one run."""

    num_server_rounds: Annotated[int, Field(ge=1, le=10**7)] = 50
    """Rounds of training."""
    num_supernodes: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    """The number of clients. Unset: the task's own sites, or 20, or the devices that connect."""
    fraction_train: Annotated[float, Field(ge=1e-9, le=1)] = 1.0
    """The share of clients that train in a round."""
    fraction_evaluate: Share | None = None
    """The share of clients that evaluate on their own held-out data. Unset: up to 1,000 clients,
    after the last round or, if the server has no test set, after every evaluated round."""
    evaluate_every: Count = 1
    """Evaluate every so many rounds. The last round is always evaluated."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the first model, the partition, the cohorts and the batches; never privacy noise."""
    round_timeout: Positive = 600.0
    """Seconds that clients have to reply."""
    wait_timeout: Positive = 600.0
    """Deployment: seconds to wait for enough devices before giving up."""
    quorum: Share = 0.5
    """Deployment: the share of a round's cohort that must reply for the round to count."""
    tensorboard: bool = False
    """Also write TensorBoard scalars into the run folder."""

    task: TaskConfig = TaskConfig()
    train: TrainConfig = TrainConfig()
    strategy: StrategyConfig = StrategyConfig()
    server: ServerConfig = ServerConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    attack: AttackConfig = AttackConfig()

    @property
    def private(self) -> bool:
        """Whether a privacy mode is on."""
        return self.privacy.mode != "none"
