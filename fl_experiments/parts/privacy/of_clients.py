"""Privacy for whole clients: their uploads are clipped, and get noise at the server or before they are sent."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fl_experiments.core.ranks import from_all
from fl_experiments.errors import InputError
from fl_experiments.parts.conflicts import Does, Fact, RulesOut
from fl_experiments.parts.messages import Message, Shared
from fl_experiments.parts.part import Block, ExchangeRecord, Outcome, Part, Rehearsal, RoundRecord
from fl_experiments.parts.privacy.gaussian import EPSILON, CentralPrivacy, gaussian

CLIPPED = "privacy/clipped"
_NONE = "use privacy=none"


class ClientPrivacy(Part):
    """What both forms share. No buffer is sent, which is right only for those that training leaves as they are."""

    name = "privacy"

    def __init__(self, privacy: CentralPrivacy, shared: Shared, seed: int, cohort: int) -> None:
        self.privacy = privacy
        self.has_buffers = bool(shared.buffers.sizes)
        self.seed = seed
        self.cohort = cohort

    def does(self) -> Iterator[Does]:
        yield Does(Fact.ALTERS_UPLOADS, "privacy clips the uploads and adds noise", _NONE)

    def rules_out(self) -> Iterator[RulesOut]:
        yield RulesOut(Fact.BUFFERS, "Buffers get no noise")
        unequal = Fact.UNEQUAL_WEIGHTS | Fact.OWN_WEIGHTS | Fact.OWN_WEIGHTS_IN_MEAN | Fact.DELAYS
        yield RulesOut(unequal, "The privacy guarantee needs every upload to count alike", _NONE)
        telling = Fact.SURVEY | Fact.SLOTS | Fact.READS_CLIENTS
        yield RulesOut(telling, "The privacy guarantee covers only the noisy values of uploads", _NONE)
        yield RulesOut(Fact.WHOLE_MODELS, "Privacy for clients clips updates", "use privacy=example")

    def prepare(self, rehearsal: Rehearsal) -> None:
        if self.has_buffers:
            largest = rehearsal.federation.train.sizes.argmax()
            rehearsal.train(np.array([largest]), lambda round, block: _require_constant_buffers(block))
        self.privacy.calibrate([(self._foreseen(rehearsal),)])
        self.privacy.expect(self.cohort)

    def _foreseen(self, rehearsal: Rehearsal) -> tuple[float, int]:
        """The chance that a release includes a client, and the most releases up to the horizon."""
        raise NotImplementedError

    def on_blocks(self, blocks: Iterable[Block], exchange: ExchangeRecord) -> Iterator[Block]:
        for block in blocks:
            _require_constant_buffers(block)
            yield block

    def on_upload(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        """All of a client's uploads are scaled together, to a norm of at most the round's clip."""
        bound = self.privacy.bound
        norms = torch.stack([each.values.norms() for each in messages]).norm(dim=0)
        exchange.counts.totals[CLIPPED] += (norms > bound).sum()  # it stays on the device
        factors = bound / norms.clamp(min=bound)
        return [each.with_values(each.values.dense() * factors[:, None]) for each in messages]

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
        self.chance = cohort / population

    def rules_out(self) -> Iterator[RulesOut]:
        yield from super().rules_out()
        chosen = Fact.OTHER_SAMPLER | Fact.OFFLINE | Fact.OVER_SELECTION | Fact.QUEUE | Fact.OWN_COHORT
        yield RulesOut(chosen, "Central privacy is accounted for Poisson sampling", "use privacy=example")
        more = Fact.ROBUST | Fact.SEES_EACH | Fact.SEVERAL_EXCHANGES
        yield RulesOut(more, "Central privacy covers one noisy sum in a round", "use privacy=local")
        if self.privacy.noise != 0:
            fix = "use privacy=local, or privacy.noise=0 to clip only"
            yield RulesOut(Fact.FORGES_FROM_HONEST, "ε holds only once the server has added its noise", fix)

    def _foreseen(self, rehearsal: Rehearsal) -> tuple[float, int]:
        return self.chance, max(rehearsal.horizon, 1)

    def on_reduced(self, outcome: Outcome, exchange: ExchangeRecord) -> None:
        """Whether anybody came is a secret, so every declared upload gets noise, and the divisor is fixed."""
        for name, each in outcome.aggregates.items():
            rng = self.privacy.generator(self.seed, "noise", exchange.round, name)
            total = each.mean * round(each.weight) + gaussian(each.mean, self.privacy.std, rng, same_on_all_ranks=True)
            value = total if each.upload.reduce == "sum" else total / self.cohort
            outcome.aggregates[name] = replace(each, value=value, is_received=True)
        outcome.weight = self.cohort
        outcome.is_empty = False

    def finish(self, round: RoundRecord) -> None:
        round.metrics[EPSILON] = self.privacy.worst_epsilon([((self.chance, round.number),)])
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
        """Each client's uploads so far. The same noise twice could be subtracted away."""

    def rules_out(self) -> Iterator[RulesOut]:
        yield from super().rules_out()
        why = "Under local privacy, the time of an upload would give away how many rows its client has"
        yield RulesOut(Fact.DROPS_THE_SLOW, why, "use privacy=example")
        why = "Under local privacy, being dropped would give a client's data away"
        yield RulesOut(Fact.DROPS_NON_FINITE | Fact.DROPS_BY_DATA, why, _NONE)

    def _foreseen(self, rehearsal: Rehearsal) -> tuple[float, int]:
        if self.privacy.epsilon is None:
            return 1.0, 1
        uploads = Counter[tuple[int, int]]()

        def count(round: int, block: Block) -> None:
            if block.declared and block.declared.uploads:
                uploads.update((round, client) for client in block.clients.ids.tolist())

        rehearsal.train(rehearsal.federation.trainable[:1], count)
        return 1.0, max(rehearsal.participations().values(), default=1) * max(uploads.values(), default=1)

    def on_upload(self, messages: list[Message], exchange: ExchangeRecord) -> list[Message]:
        messages = super().on_upload(messages, exchange)
        for position, client in enumerate(messages[0].clients.tolist()):
            earlier = self.in_this_round[client]
            self.in_this_round[client] += 1
            rng = self.privacy.generator(self.seed, "noise", exchange.round, client, *[earlier] * bool(earlier))
            for values in (each.values.dense() for each in messages):  # clipping has made them anew
                values[position] += gaussian(values[position], self.privacy.std, rng)
        return messages

    def merge(self) -> None:
        for theirs in from_all(self.in_this_round):
            self.in_this_round |= theirs

    def finish(self, round: RoundRecord) -> None:
        self.in_this_round = Counter()
        for exchange in round.exchanges:
            self.releases.update(exchange.clients.tolist() if exchange.declared.uploads else ())
        epsilon = self.privacy.worst_epsilon([((1.0, max(self.releases.values(), default=0)),)])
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
    part = block.declared.shared.buffers
    if not part.sizes:
        return
    changed = (part.of(block.trained.buffers) != part.of(block.start.buffers)).any(0).split(part.sizes)
    if name := next((name for name, values in zip(part.names, changed, strict=True) if values.any()), None):
        raise InputError(
            f"Training changes the buffer '{name}', and sharing it would void the privacy guarantee. Use "
            "model.norm=group in place of BatchNorm, or keep its statistics local with algo=fedbn."
        )
