"""Which keys have no effect in a config, and why. A run refuses them, and a sweep leaves them out of a job."""

from collections.abc import Iterator, Mapping

from fl_experiments.app.config.job import Config, lookup
from fl_experiments.app.config.schemas import OPTIONS, option_in

NO_SERVER = "algo=centralized has no server"
SCHEDULER_OF = {
    "optimizer": "scheduler",
    "server_optimizer": "server_scheduler",
    "replay.optimizer": "replay.scheduler",
}
"""The key of each optimizer's scheduler."""
_FEDERATED_ONLY = (
    *("clients_per_round", "sampler", "weighting", "stragglers", "drop_non_finite", "faults", "replay", "trainer"),
    *("server_optimizer", "server_scheduler", "server_clip_norm"),
    *("aggregator", "mixing", "compression", "token_privacy", "system"),
    *("attack", "topology", "client_models", "local.keep_optimizer", "audit.uploads_every"),
)

_Reasons = Iterator[tuple[str, list[str]]]
"""Each reason, with the keys that have no effect because of it."""


def unused_keys(config: Config) -> dict[str, str]:
    """The keys and sections that have no effect in this config, each with the first reason that applies."""
    unused: dict[str, str] = {}
    for rules in (_of_centralized, _of_privacy, _of_faults, _of_optimizers, _of_model, _of_algorithm, _of_the_rest):
        for reason, keys in rules(config):
            for key in keys:
                unused.setdefault(key, reason)
    return unused


def reason_unused(key: str, unused: Mapping[str, str]) -> str | None:
    """Why a key has no effect, if it or its section is among the `unused_keys`."""
    while key and key not in unused:
        key = key.rpartition(".")[0]
    return unused.get(key)


def _is_chosen(config: Config, group: str, name: str) -> bool:
    return option_in(config[group]) is OPTIONS[group, name]


def _keys_except(config: Config, section: str, *excluded: str) -> list[str]:
    return [f"{section}.{name}" for name in config[section] if name not in excluded]


def _of_centralized(config: Config) -> _Reasons:
    if _is_chosen(config, "algo", "centralized"):
        yield NO_SERVER, list(_FEDERATED_ONLY)
        if not _is_chosen(config, "privacy", "example"):
            yield NO_SERVER, ["privacy"]


def _of_privacy(config: Config) -> _Reasons:
    if _is_chosen(config, "privacy", "central"):
        yield "privacy=central shows nobody a single upload", ["audit.uploads_every"]
    if config["privacy"].get("clip_quantile", 0) is None:
        yield "privacy.clip_quantile is not set", ["privacy.clip_rate", "privacy.count_noise"]
    if not config["token_privacy"]["extraction"]:
        yield "token_privacy.extraction is off", ["token_privacy.max_extraction", "token_privacy.rare_share"]
    if not config["token_privacy"]["leakage"]:
        yield "token_privacy.leakage is off", ["token_privacy.max_leakage"]


def _of_faults(config: Config) -> _Reasons:
    faults = config["faults"]
    if not faults["fraction"]:
        yield "faults.fraction is 0", [*_keys_except(config, "faults", "fraction"), "attack"]
    if not _is_chosen(config, "attack", "by_kind"):
        yield "the attack is your own", _keys_except(config, "faults", "fraction", "clients")
    if faults["kind"] != "alie":
        yield "faults.kind is not alie", ["faults.z"]
    if faults["kind"] != "backdoor":
        yield "faults.kind is not backdoor", ["faults.target", "faults.patch", "faults.poisoned"]


def _of_optimizers(config: Config) -> _Reasons:
    if not config["replay"]["fraction"]:
        yield "replay.fraction is 0", _keys_except(config, "replay", "fraction")
    if config["optimizer"].get("_target_") == "torch.optim.SGD" and not config["optimizer"].get("momentum"):
        yield "SGD without momentum has no state", ["local.keep_optimizer"]
    for optimizer, scheduler in SCHEDULER_OF.items():
        if option_in(lookup(config, scheduler)) in (OPTIONS["scheduler", "regime"], OPTIONS["scheduler", "ramp_decay"]):
            yield f"the {scheduler} sets the rate itself", [f"{optimizer}.lr"]


def _of_model(config: Config) -> _Reasons:
    model = config["model"]
    if model.get("lora") and not model["lora"].get("rank"):
        yield "model.lora.rank is 0", ["model.lora.alpha", "model.lora.dropout", "model.lora.targets"]
    if model.get("dropout_last_only") and not model.get("dropout"):
        yield "model.dropout is 0", ["model.dropout_last_only"]


def _of_algorithm(config: Config) -> _Reasons:
    algo = config["algo"]
    if (option := option_in(algo)) is None:  # a user's own keys may mean anything
        return
    if "topology" not in option.uses:
        yield "this algorithm's clients talk to the server only", ["topology"]
    if "client_models" not in option.uses:
        yield "this algorithm trains one architecture", ["client_models"]
    if option.name == "diloco":
        yield "algo=diloco always keeps the optimizer's state", ["local.keep_optimizer"]
    if option.name == "apfl" and not algo.get("adaptive"):
        yield "algo.adaptive is off", ["algo.alpha_steps"]
    if "staleness" in algo:
        yield "an asynchronous server waits for no cohort", ["system.over_selection"]
        reason = f"algo.staleness is {algo['staleness']}"
        if algo["staleness"] != "polynomial":
            yield reason, ["algo.exponent"]
        if algo["staleness"] != "hinge":
            yield reason, ["algo.hinge_after", "algo.hinge_slope"]
        if algo.get("client"):
            yield "algo.client trains the clients", ["algo.mu"]


def _of_the_rest(config: Config) -> _Reasons:
    if not config["stragglers"]["fraction"]:
        yield "stragglers.fraction is 0", _keys_except(config, "stragglers", "fraction")
    if config["scheduled_sampling"]["initial"] == config["scheduled_sampling"]["final"]:
        yield "scheduled_sampling.initial and .final are equal", ["scheduled_sampling.start", "scheduled_sampling.end"]
    if config["system"].get("availability") == 1 and "path" not in config["system"]:
        yield "system.availability is 1", ["system.period"]
    if not config["eval"]["generate"]:
        yield "eval.generate is off", ["eval.generate_every", "eval.max_new_tokens"]
    if config["init_from"] is None:
        yield "init_from is not set", ["init_optimizer"]
