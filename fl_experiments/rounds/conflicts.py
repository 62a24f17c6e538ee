"""Which settings of a federated round cannot be combined. Each rule follows from what the parts declare."""

from collections.abc import Iterator
from itertools import chain

from fl_experiments.algorithms.uploads import UPDATE
from fl_experiments.errors import InputError
from fl_experiments.optim.schedules import Schedule
from fl_experiments.parts.declarations import Declarations
from fl_experiments.rounds.cohort import Selector, poisson, uniform
from fl_experiments.rounds.settings import RoundSettings
from fl_experiments.rounds.timing.system import Fleet
from fl_experiments.rounds.trainer import Setup


def refuse_conflicts(
    settings: RoundSettings, setup: Setup, declared: Declarations, selector: Selector, fleet: Fleet | None
) -> None:
    """Raise an InputError that names the first conflict and its fix, if there is one."""
    for message in chain(
        _of_time(settings, selector),
        _of_the_algorithm(settings, setup),
        _of_privacy(settings, declared, selector, fleet),
        _without_effect(settings, setup, declared, selector),
    ):
        raise InputError(message)
    settings.reducer.check(settings.buffer or selector.size)
    privacy = settings.privacy
    central_noise = privacy is not None and privacy.central and privacy.noise != 0
    settings.faults.check(settings.buffer or selector.size, central_noise)


def _of_time(settings: RoundSettings, selector: Selector) -> Iterator[str]:
    name, traits = settings.algorithm_name, settings.algorithm.traits
    over_selects = settings.system is not None and settings.system.over_selection
    if settings.buffer and over_selects:
        yield f"{name} waits for no cohort, so system.over_selection does not apply. Remove it."
    if over_selects and not selector.spare:
        yield (
            f"system.over_selection needs spare clients, but all {selector.size} take part in every round. "
            "Lower clients_per_round, or remove it."
        )
    if settings.buffer and settings.stragglers.fraction and not settings.stragglers.keep:
        yield (
            f"{name} waits for nobody, so it has no reason to drop stragglers. Remove stragglers.keep=false, and "
            "use system.dropout or system.deadline to lose jobs."
        )
    if settings.buffer == 1 and (not settings.reducer.weighted or settings.actual_weighting != "uniform"):
        yield (
            f"Here {name} applies each upload alone, so there is nothing to weigh or compare. Use aggregator=mean "
            "without weighting or mixing, or algo=fedbuff with a larger algo.buffer."
        )
    if settings.buffer and (traits.own_weights or traits.tracks_population):
        yield f"{name} weighs uploads by their age, so its clients' part cannot weigh them too. Change algo.client."


def _of_the_algorithm(settings: RoundSettings, setup: Setup) -> Iterator[str]:
    name, traits = settings.algorithm_name, settings.algorithm.traits
    reducer, is_robust = type(settings.reducer).__name__, not settings.reducer.weighted
    if traits.plain_sgd and not setup.context.optimizer.plain_sgd:
        yield f"{name}'s formulas hold for plain SGD only. Use optimizer=sgd with optimizer.momentum=0."
    if traits.tracks_population and settings.weighting == "processed":
        yield f"{name} needs client weights that stay fixed. Use weighting=examples or weighting=uniform."
    if traits.ignores_weighting and settings.weighting is not None:
        yield f"{name} weighs the clients itself, so weighting does not apply. Remove it."
    if is_robust and (traits.tracks_population or traits.own_weights):
        yield (
            f"{name} relies on a weighted mean, which {reducer} is not. "
            f"Use aggregator=mean with mixing=none{_or_without_own_weights(settings)}."
        )
    if traits.exact_updates and (settings.privacy or is_robust or settings.compression.lossy):
        yield (
            f"{name}'s step needs the exact mean of the clients' updates. "
            "Use privacy=none, aggregator=mean, mixing=none and compression=none."
        )
    if traits.own_server_step and _changes_the_servers_step(settings):
        yield (
            f"{name} takes the server's step by its own rule. "
            "Remove the server_optimizer, server_scheduler, server_clip_norm and replay settings."
        )
    if is_robust and settings.actual_weighting != "uniform":
        yield f"{reducer} gives every client the same say. Remove weighting."


def _of_privacy(
    settings: RoundSettings, declared: Declarations, selector: Selector, fleet: Fleet | None
) -> Iterator[str]:
    """Of privacy for each client. `dp_sgd/rehearsal.py` has those of privacy for each example."""
    if settings.privacy is None:
        return
    name = settings.algorithm_name
    if settings.algorithm.traits.own_weights:
        yield (
            f"{name} weighs updates by what clients report, which voids privacy. "
            f"Use privacy=none{_or_without_own_weights(settings)}."
        )
    if settings.actual_weighting != "uniform":
        yield f"weighting={settings.weighting} voids the privacy guarantee. Remove it."
    if settings.central_privacy:
        yield from _of_central_privacy(settings, selector, fleet)
    else:
        yield from _of_local_privacy(settings)
    if selector.surveys:
        yield "The sampler chooses by sizes or losses, which voids the privacy guarantee. Remove the sampler."
    if any(upload.slots for upload in declared.uploads.values()):
        yield f"With {name}, the choice of what a client sends gives its data away. Use privacy=none."


def _of_central_privacy(settings: RoundSettings, selector: Selector, fleet: Fleet | None) -> Iterator[str]:
    if settings.buffer:
        yield (
            f"Central privacy is accounted for Poisson sampling, but with {settings.algorithm_name} the fast "
            "clients come first. Use privacy=example, or a synchronous algorithm."
        )
    if selector.spare or (fleet and not fleet.is_always_online):
        yield (
            "Central privacy needs each client to take part independently of the others. "
            "Remove system.over_selection, and set every availability to 1."
        )
    if not settings.reducer.weighted:
        yield (
            f"Central privacy bounds a sum, so {type(settings.reducer).__name__} voids it. "
            "Use aggregator=mean with mixing=none, or privacy=local."
        )
    if settings.sampler not in (uniform, poisson):
        yield "Central privacy is accounted for Poisson sampling, so another sampler voids it. Remove the sampler."


def _of_local_privacy(settings: RoundSettings) -> Iterator[str]:
    system, metrics = settings.system, settings.token_privacy
    if system and (system.over_selection or system.deadline or settings.buffer):
        yield (
            "Under local privacy, the time of an upload would give away how many rows its client has. "
            "Use privacy=example, or a synchronous algorithm without system.deadline and system.over_selection."
        )
    if settings.drop_non_finite or metrics.max_extraction is not None or metrics.max_leakage is not None:
        yield (
            "Under local privacy, being dropped would give a client's data away. "
            "Remove drop_non_finite and the thresholds of token_privacy."
        )


def _without_effect(settings: RoundSettings, setup: Setup, declared: Declarations, selector: Selector) -> Iterator[str]:
    name, fraction = settings.algorithm_name, settings.stragglers.fraction
    straggle_independently = settings.central_privacy or settings.buffer
    if fraction and not round(fraction * selector.size) and not straggle_independently:
        yield f"stragglers.fraction={fraction} is none of a cohort of {selector.size}. Raise it."
    if declared.uploads[UPDATE].slots and settings.buffer:
        yield f"{name} keeps several models, and asynchronous training has one. Extend FedAvg instead."
    if declared.uploads[UPDATE].slots and settings.replay:
        yield f"{name} keeps several models, and replay trains one. Remove replay.fraction."
    if not declared.weights.sizes:
        if len(declared.uploads) == 1 and (_changes_the_uploads(settings) or _changes_the_servers_step(settings)):
            yield f"With {name} nothing is sent, so settings of the server and the uploads do not apply. Remove them."
        if _changes_the_servers_step(settings):
            yield f"With {name} no weights are sent, so settings of the server's step do not apply. Remove them."
    if "batch" in (setup.schedule.interval, settings.server_schedule.interval):
        yield "A federated schedule steps by round. Remove interval=batch, or use algo=centralized."


def _or_without_own_weights(settings: RoundSettings) -> str:
    way = settings.algorithm.traits.without_own_weights
    return f", or {way}" if way else ""


def _changes_the_uploads(settings: RoundSettings) -> bool:
    is_lossy = settings.privacy or settings.compression.lossy or settings.faults.fraction
    return bool(is_lossy or not settings.reducer.weighted or settings.weighting)


def _changes_the_servers_step(settings: RoundSettings) -> bool:
    optimizer, has_schedule = settings.server_optimizer, type(settings.server_schedule) is not Schedule
    is_tuned = not optimizer.plain_sgd or optimizer.rate != 1 or optimizer.weight_decay or has_schedule
    return bool(is_tuned or settings.server_clip_norm or settings.replay)
