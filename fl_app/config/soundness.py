"""Settings that are each valid, but wrong together."""

from fl_app.config.schema import LINEAR_STRATEGIES, RunConfig
from fl_app.errors import ConfigError


def check(config: RunConfig) -> None:
    """Refuse a combination that would not do what it says, naming the sound alternative."""
    strategy, train = config.strategy, config.train
    if strategy.mixing != "none" and strategy.name in LINEAR_STRATEGIES:
        raise ConfigError(
            f"strategy.mixing = {strategy.mixing}: it prepares updates for a robust rule, and "
            f"{strategy.name} is not one; set strategy.name = trimmed-mean, say"
        )
    if train.momentum and train.optimizer != "sgd":
        raise ConfigError(f"train.momentum = {train.momentum}: only train.optimizer = sgd has it")
    if strategy.name == "scaffold" and train.optimizer != "sgd":
        raise ConfigError(
            f"train.optimizer = {train.optimizer}: scaffold's correction is defined for sgd only"
        )
    _check_task(config)
    if config.private:
        _check_private(config)
        return
    for key, value in config.privacy.model_dump(by_alias=True, exclude_defaults=True).items():
        raise ConfigError(
            f"privacy.{key} = {value}: it protects nothing while privacy.mode is none; "
            "set privacy.mode to central, local or record"
        )


def _check_task(config: RunConfig) -> None:
    task = config.task.model_dump(by_alias=True)
    for_tables = ("label", "site", "schema", "test-data")
    unused = {"digits": ("data", *for_tables), "fashion-mnist": for_tables}
    for key in filter(task.get, unused.get(task["name"], ())):
        raise ConfigError(
            f"task.{key} = {task[key]}: task.name is {task['name']}, which would ignore it; "
            "set task.name = table, or name your own task"
        )


def _check_private(config: RunConfig) -> None:
    privacy, rule = config.privacy, config.strategy.name
    if privacy.epsilon is None and privacy.noise_multiplier is None:
        raise ConfigError(
            f"privacy.mode = {privacy.mode}: give privacy.epsilon or privacy.noise-multiplier"
        )
    if rule == "scaffold":
        raise ConfigError(
            "strategy.name = scaffold: its control variates carry data past the privacy "
            "mechanism; use fedprox against drift"
        )
    if privacy.mode == "central" and rule not in LINEAR_STRATEGIES:
        raise ConfigError(
            f"strategy.name = {rule}: central noise covers a clipped sum, and this rule's "
            "sensitivity is not bounded so; use privacy.mode = local, or fedavg"
        )
    if config.fraction_evaluate:
        raise ConfigError(
            f"fraction-evaluate = {config.fraction_evaluate}: clients' exact scores would escape "
            "the privacy guarantee; leave it unset, and the server's test set gives the accuracy"
        )
    if privacy.mode == "central" and privacy.max_participations is not None:
        raise ConfigError(
            "privacy.max-participations: central samples every client independently each round; "
            "it applies to local and record"
        )
