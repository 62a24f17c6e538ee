"""Privacy for whole clients: their uploads are clipped, and get noise at the server or before they are sent."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fl_experiments.core import randomness
from fl_experiments.core.ranks import from_all
from fl_experiments.errors import InputError
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.messages import Message, Shared
from fl_experiments.parts.part import Block, ExchangeRecord, Outcome, Part, Rehearsal, RoundRecord
from fl_experiments.parts.privacy.gaussian import EPSILON, CentralPrivacy, gaussian

CLIPPED = "privacy/clipped"
_NO_PRIVACY = "use privacy=none"


class ClientPrivacy(Part):
    """What central and local privacy share: clipping. Buffers are not sent, so training must leave them unchanged."""

    name = "privacy"

    def __init__(self, privacy: CentralPrivacy, shared: Shared, seed: int, cohort: int) -> None:
        self.privacy = privacy
        self.has_buffers = bool(shared.buffers.sizes)
        self.seed = seed
        self.cohort = cohort

    def does(self) -> Iterator[Does]:
        yield Does(Fact.ALTERS_UPLOADS, "privacy clips the uploads and adds noise", _NO_PRIVACY)

    def rules_out(self) -> Iterator[RulesOut]:
        yield RulesOut(Fact.BUFFERS, "Buffers get no noise")
        unequal = Fact.UNEQUAL_WEIGHTS | Fact.OWN_WEIGHTS | Fact.OWN_WEIGHTS_IN_MEAN | Fact.DELAYS
        yield RulesOut(unequal, "The privacy guarantee needs every upload to count alike", _NO_PRIVACY)
        revealing = Fact.SURVEY | Fact.SLOTS | Fact.READS_CLIENTS
        yield RulesOut(revealing, "The privacy guarantee covers only the noisy values of uploads", _NO_PRIVACY)
        yield RulesOut(Fact.WHOLE_MODELS, "Privacy for clients clips updates", "use privacy=example")

    def prepare(self, rehearsal: Rehearsal) -> None:
        if self.has_buffers:
            largest = rehearsal.federation.train.sizes.argmax()
            rehearsal.train(np.array([largest]), lambda round, block: _require_constant_buffers(block))
        self.privacy.calibrate([(self._planned_releases(rehearsal),)])
        self.privacy.expect(self.cohort)

    def _planned_releases(self, rehearsal: Rehearsal) -> tuple[float, int]:
        """The chance that a release includes a client, and the most releases up to the horizon."""
        raise NotImplementedError

    def on_blocks(self, blocks: Iterable[Block], exchange: ExchangeRecord) -> Iterator[Block]:
        for block in blocks:
            _require_constant_buffers(block)
            yield block

    def on_upload(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        """All of a client's uploads are scaled together, to a norm of at most the round's clip."""
        bound = self.privacy.bound
        norms = torch.stack([message.values.norms() for message in messages]).norm(dim=0)
        exchange.counts.totals[CLIPPED] += (norms > bound).sum()  # it stays on the device
        factors = bound / norms.clamp(min=bound)
        return [message.with_values(message.values.dense() * factors[:, None]) for message in messages]

    def finish(self, round: RoundRecord) -> None:
        if round.uploads:
            round.metrics[CLIPPED] = round.counts.totals[CLIPPED] / round.uploads

    def remarks(self) -> dict[str, Any]:
        return self.privacy.remarks()

    def state(self) -> dict[str, Any]:
        return {"noise": self.privacy.multiplier, "clip": self.privacy.bound}

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["noise"] is not None:  # another version of the accountant may calibrate it differently
            self.privacy.use(state["noise"])
            self.privacy.bound = state["clip"] or self.privacy.clip


class NoiseAtServer(ClientPrivacy):
    """Central privacy. It comes after compression, which would break the bound of the clip."""

    def __init__(self, privacy: CentralPrivacy, shared: Shared, seed: int, cohort: int, population: int) -> None:
        super().__init__(privacy, shared, seed, cohort)
        self.sampling_rate = cohort / population

    def rules_out(self) -> Iterator[RulesOut]:
        yield from super().rules_out()
        not_poisson = Fact.OTHER_SAMPLER | Fact.OFFLINE | Fact.OVER_SELECTION | Fact.QUEUE | Fact.OWN_COHORT
        yield RulesOut(not_poisson, "Central privacy is accounted for Poisson sampling", "use privacy=example")
        beyond_one_sum = Fact.ROBUST | Fact.SEES_EACH | Fact.SEVERAL_EXCHANGES
        yield RulesOut(beyond_one_sum, "Central privacy covers one noisy sum in a round", "use privacy=local")
        if self.privacy.noise != 0:
            fix = "use privacy=local, or privacy.noise=0 to clip only"
            yield RulesOut(Fact.FORGES_FROM_HONEST, "ε holds only once the server has added its noise", fix)

    def _planned_releases(self, rehearsal: Rehearsal) -> tuple[float, int]:
        return self.sampling_rate, max(rehearsal.horizon, 1)

    def on_reduced(self, outcome: Outcome, exchange: ExchangeRecord) -> None:
        """Whether anybody came is a secret, so every declared upload gets noise, and the divisor is fixed."""
        for name, aggregate in outcome.aggregates.items():
            rng = self.privacy.generator(self.seed, "noise", exchange.round, name)
            noise = gaussian(aggregate.mean, self.privacy.std, rng, same_on_all_ranks=True)
            total = aggregate.mean * round(aggregate.weight) + noise
            value = total if aggregate.upload.reduce == "sum" else total / self.cohort
            outcome.aggregates[name] = replace(aggregate, value=value, is_received=True)
        outcome.weight = self.cohort
        outcome.is_empty = False

    def finish(self, round: RoundRecord) -> None:
        round.metrics[EPSILON] = self.privacy.worst_epsilon([((self.sampling_rate, round.number),)])
        super().finish(round)
        if self.privacy.clip_quantile is not None:
            round.metrics["privacy/clip"] = self.privacy.bound
            rng = self.privacy.generator(self.seed, "count", round.number)
            self.privacy.adapt(round.uploads, round.counts.totals[CLIPPED], rng)


class NoiseAtClients(ClientPrivacy):
    """Local privacy. Each exchange in which a client may upload is a release."""

    def __init__(self, privacy: CentralPrivacy, shared: Shared, seed: int, cohort: int) -> None:
        super().__init__(privacy, shared, seed, cohort)
        self.releases: Counter[int] = Counter()
        self.in_this_round: Counter[int] = Counter()
        """Each client's uploads in this round. Each needs other noise, or subtracting two would cancel it."""

    def rules_out(self) -> Iterator[RulesOut]:
        yield from super().rules_out()
        why = "Under local privacy, the time of an upload would give away how many rows its client has"
        yield RulesOut(Fact.DROPS_THE_SLOW, why, "use privacy=example")
        why = "Under local privacy, being dropped would give a client's data away"
        yield RulesOut(Fact.DROPS_NON_FINITE | Fact.DROPS_BY_DATA, why, _NO_PRIVACY)

    def _planned_releases(self, rehearsal: Rehearsal) -> tuple[float, int]:
        if self.privacy.epsilon is None:
            return 1.0, 1
        uploads = Counter[tuple[int, int]]()

        def count(round: int, block: Block) -> None:
            if block.declared and block.declared.uploads:
                uploads.update((round, client) for client in block.clients.ids.tolist())

        rehearsal.train(rehearsal.federation.trainable[:1], count)
        most_rounds = max(rehearsal.participations().values(), default=1)
        most_in_a_round = max(uploads.values(), default=1)
        return 1.0, most_rounds * most_in_a_round

    def on_upload(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        messages = super().on_upload(messages, exchange)
        for position, client in enumerate(messages[0].clients.tolist()):
            earlier = self.in_this_round[client]
            self.in_this_round[client] += 1
            rng = self.privacy.generator(self.seed, "noise", exchange.round, client, *randomness.repetition(earlier))
            for message in messages:
                values = message.values.dense()  # clipping has made a new tensor, which may be changed in place
                values[position] += gaussian(values[position], self.privacy.std, rng)
        return messages

    def merge(self) -> None:
        for theirs in from_all(self.in_this_round):
            self.in_this_round |= theirs

    def finish(self, round: RoundRecord) -> None:
        self.in_this_round = Counter()
        for exchange in round.exchanges:
            if exchange.declared.uploads:
                self.releases.update(exchange.clients.tolist())
        most_releases = max(self.releases.values(), default=0)
        epsilon = self.privacy.worst_epsilon([((1.0, most_releases),)])
        self.privacy.require_within_target(epsilon)
        round.metrics[EPSILON] = epsilon
        super().finish(round)

    def state(self) -> dict[str, Any]:
        return super().state() | {"releases": list(self.releases.items())}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.releases = Counter(dict(state["releases"]))


def _require_constant_buffers(block: Block) -> None:
    assert block.declared
    buffers = block.declared.shared.buffers
    if not buffers.sizes:
        return
    changed = (buffers.of(block.trained.buffers) != buffers.of(block.start.buffers)).any(0)
    for name, values in zip(buffers.names, changed.split(buffers.sizes), strict=True):
        if values.any():
            raise InputError(
                f"Training changes the buffer '{name}', and sharing it would void the privacy guarantee. Use "
                "model.norm=group in place of BatchNorm, or keep its statistics local with algo=fedbn."
            )
