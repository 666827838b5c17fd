"""From a config to the stages that the server runs."""

from fl_app import user_code
from fl_app.config import RunConfig
from fl_app.config.schema import LINEAR_STRATEGIES, ServerConfig, is_user_code
from fl_app.errors import ConfigError, describe
from strategies import optimizers, rules
from strategies.aggregator import Aggregator
from strategies.privacy.central import CentralPrivacy
from strategies.scaffold import Scaffold, ServerControl


def build_aggregator(config: RunConfig, privacy: CentralPrivacy | None = None) -> Aggregator:
    """The rule, the server's optimiser and SCAFFOLD's state, around a central mechanism if any."""
    schedule = scaffold_of(config)
    control = ServerControl(schedule) if schedule else None
    return Aggregator(build_rule(config), _optimizer(config.server), privacy, control)


def scaffold_of(config: RunConfig) -> Scaffold | None:
    """SCAFFOLD's schedule, if that is the strategy."""
    train = config.train
    if config.strategy.name != "scaffold":
        return None
    return Scaffold(train.epochs, train.batch_size, train.learning_rate)


def build_rule(config: RunConfig) -> rules.Rule:
    """The rule that `strategy.name` names, behind its mixing."""
    strategy, rule = config.strategy, _plain_rule(config)
    if strategy.mixing == "bucketing":
        return rules.Bucketing(rule, strategy.bucket_size, config.seed)
    return rules.NearestMixing(rule, strategy.attackers) if strategy.mixing == "nearest" else rule


def _plain_rule(config: RunConfig) -> rules.Rule:
    strategy, mode = config.strategy, config.privacy.mode
    if is_user_code(strategy.name):
        return _users_rule(strategy.name)
    if strategy.name in LINEAR_STRATEGIES:
        # Under `local` no count is sent, so any that arrives is a lie.
        caps = {"central": strategy.max_weight or 1, "local": 1}
        return rules.Mean(caps.get(mode, strategy.max_weight))
    return {
        "trimmed-mean": rules.TrimmedMean(strategy.trim),
        "median": rules.Median(),
        "krum": rules.MultiKrum(strategy.attackers, 1),
        "multi-krum": rules.MultiKrum(strategy.attackers, strategy.select),
        "bulyan": rules.Bulyan(strategy.attackers),
        "geometric-median": rules.GeometricMedian(),
        "centered-clipping": rules.CenteredClipping(strategy.radius),
    }[strategy.name]


def _users_rule(name: str) -> rules.Rule:
    build = user_code.load(name)
    try:
        rule = build()
    except Exception as error:
        raise ConfigError(f"strategy.name = {name}: {describe(error)}") from error
    if not isinstance(rule, rules.Rule):
        raise ConfigError(f"strategy.name = {name}: must be a subclass of strategies.Rule")
    return rule


def _optimizer(server: ServerConfig) -> optimizers.ServerOptimizer:
    given = server.model_dump(include={"learning_rate", "momentum"}, exclude_none=True)
    if server.optimizer == "sgd":
        return optimizers.Sgd(**given)
    if server.optimizer == "adagrad":
        return optimizers.Adagrad(**given, tau=server.tau)
    kind = optimizers.Adam if server.optimizer == "adam" else optimizers.Yogi
    return kind(**given, beta2=server.beta2, tau=server.tau)
