"""Mixed configs whose numbers are pinned, since stored runs must resume to the same ones after any redesign.

`python -m tests.rounds.test_pinned` adds the numbers of new configs to the fixture. It never changes the others.
"""

import json

import pytest
import torch

from tests.helpers import ROOT, clients_of, trainer

PINNED = ROOT / "tests/fixtures/pinned.json"
DATA = clients_of([31, 12, 19, 44, 16, 9, 25, 22, 14, 37, 11, 28], shape=(6,))
WORLD = "data.public=true model.hidden=[7] clients_per_round=7 local.batch_size=4"
SLOW = "system=lognormal system.speed=10"
CONFIGS = [
    "engine=loop",
    "algo=fedprox engine.block=3 stragglers.fraction=0.4 local.epochs=3",
    "model.norm=batch server_optimizer=fedadam stragglers.fraction=0.3 stragglers.keep=false",
    "algo=scaffold compression=top_k",
    "algo=scaffold privacy=central privacy.noise=0.3",
    "algo=feddyn compression=quantize compression.stochastic=true faults.fraction=0.2 faults.kind=ipm",
    "algo=fednova optimizer.momentum=0.5 local.epochs=2 weighting=processed",
    "algo=dga algo.late_probability=0.4 algo.statistic=variance",
    "algo=qffl server_clip_norm=0.05",
    "algo=fedexp",
    "algo=fedacg model.norm=batch",
    "algo=ifca algo.clusters=3 server_optimizer.momentum=0.5 model.norm=batch",
    "algo=fedproto compression=quantize system=uniform",
    "algo=ditto privacy=local privacy.noise=0.05 compression=top_k",
    "algo=apfl algo.adaptive=true",
    "algo=fedbn model.norm=batch privacy=central privacy.noise=0.2",
    "algo=fedper sampler=power_of_choice",
    "algo=local optimizer=adam",
    "algo=moon replay.fraction=0.1 replay.optimizer.momentum=0.5",
    "algo=fedlabels algo.burn_in=1 algo.threshold=0.4",
    "algo=pfedme sampler=by_size weighting=uniform eval.finetune_steps=2",
    "aggregator=median faults.fraction=0.25 faults.kind=noise model.norm=batch",
    "aggregator=krum mixing=nnm faults.fraction=0.25 faults.kind=alie faults.z=1 compression=quantize",
    "aggregator=centered_clip mixing=bucketing faults.fraction=0.25 engine.block=2",
    "aggregator=geometric_median faults.fraction=0.25 faults.kind=label_flip privacy=local privacy.noise=0.01",
    "aggregator=trimmed_mean faults.fraction=0.25 faults.kind=backdoor",
    "privacy=central privacy.clip_quantile=0.5 privacy.count_noise=1 privacy.noise=0.5 stragglers.fraction=0.3",
    "privacy=central privacy.epsilon=8 rounds=4 compression=quantize system=uniform system.dropout=0.2",
    "privacy=local privacy.epsilon=50 rounds=4",
    "privacy=example algo=fedsam",
    "privacy=example privacy.epsilon=6 rounds=4 algo=ditto engine=loop",
    "privacy=example algo=centralized optimizer=adam",
    "algo=centralized optimizer=adam model.norm=batch",
    f"{SLOW} system.deadline=3 system.dropout=0.2 compression=top_k algo=scaffold",
    f"{SLOW} system.over_selection=0.4 engine.block=4",
    f"{SLOW} system.availability=0.5 system.period=4 sampler=power_of_choice",
    "algo=fedbuff algo.mu=0.3 model.norm=batch scheduler=exponential",
    f"algo=fedbuff {SLOW} system.dropout=0.2 aggregator=median faults.fraction=0.2 faults.kind=ipm",
    f"algo=fedbuff +algo@algo.client=ditto {SLOW} compression=top_k stragglers.fraction=0.3",
    f"algo=fedbuff algo.buffer=9 {SLOW} privacy=example privacy.epsilon=9 rounds=4",
    "algo=fedbuff algo.buffer=9 privacy=local privacy.noise=0.02",
    f"algo=fedasync {SLOW} system.availability=0.6 system.period=3 sampler=power_of_choice",
]


def numbers(config):
    """Each round's metrics, the last scores, and random projections of the last weights and buffers."""
    made = trainer(f"{WORLD} {config}" if "centralized" not in config else f"data.public=true {config}", data=DATA)
    found = {f"{round}/{name}": value for round in (1, 2, 3, 4) for name, value in made.advance(round).items()}
    found |= made.evaluate(4).metrics
    model = torch.cat([made.model.weights, made.model.buffers]).cpu()
    directions = torch.randn(3, len(model), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    found |= {f"projection/{number}": value for number, value in enumerate((directions @ model).tolist())}
    return {name: float(f"{value:.11g}") for name, value in found.items() if "time/" not in name}


@pytest.mark.parametrize("config", CONFIGS)
def test_it_gives_the_pinned_numbers(config):
    assert numbers(config) == pytest.approx(json.loads(PINNED.read_text())[config], rel=1e-8, abs=1e-9)


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    lines = [f"{json.dumps(each)}: {json.dumps(pinned.get(each) or numbers(each))}" for each in CONFIGS]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
