"""Settings that were given, but that the other settings leave without effect.

They are told and not refused, since one config may serve every cell of a comparison.
"""

from fl_app.config.loading import to_settings
from fl_app.config.schema import LINEAR_STRATEGIES, MODELS, RunConfig, is_user_code


def idle_settings(config: RunConfig) -> list[str]:
    """A sentence for each."""
    task, rule, mode = config.task, config.strategy.name, config.privacy.mode
    mixing, optimizer = config.strategy.mixing, config.server.optimizer
    own_task, attack = is_user_code(task.name), config.attack.name
    counts_attackers = rule in ("krum", "multi-krum", "bulyan") or mixing == "nearest"
    # For each key: whether it has an effect, and the key that decides that.
    used = {
        "task.model": (not own_task or task.model not in MODELS, "task.name"),
        "task.alpha": (own_task or task.partition in ("dirichlet", "quantity"), "task.partition"),
        "task.labels-per-client": (own_task or task.partition == "labels", "task.partition"),
        "train.trainer": (mode != "record", "privacy.mode"),
        "strategy.trim": (rule == "trimmed-mean", "strategy.name"),
        "strategy.attackers": (counts_attackers, "strategy.name"),
        "strategy.select": (rule == "multi-krum", "strategy.name"),
        "strategy.radius": (rule == "centered-clipping", "strategy.name"),
        "strategy.bucket-size": (mixing == "bucketing", "strategy.mixing"),
        "strategy.max-weight": (
            (False, "privacy.mode")
            if mode == "local"
            else (rule in LINEAR_STRATEGIES, "strategy.name")
        ),
        "server.beta2": (optimizer in ("adam", "yogi"), "server.optimizer"),
        "server.tau": (optimizer != "sgd", "server.optimizer"),
        "privacy.population": (mode == "central", "privacy.mode"),
        "attack.fraction": (attack != "none", "attack.name"),
        "attack.scale": (attack not in ("none", "label-flip", "nan"), "attack.name"),
        "attack.stragglers": (mode != "record", "privacy.mode"),
    }
    given, defaults = to_settings(config), to_settings(RunConfig())
    return [
        f"{key} = {given[key]} has no effect, since {decider} is {given[decider]}."
        for key, (effective, decider) in used.items()
        if not effective and given[key] != defaults[key]
    ]
