"""privacy=example: the accounts, and what would void them."""

import csv
from dataclasses import dataclass, replace

import dp_accounting as dp
import numpy as np
import pytest
import torch
from torch import nn

from fl_experiments import InputError, run, sweep
from fl_experiments.algorithms import FedAvg, Objective, Upload
from fl_experiments.parts.part import Use
from fl_experiments.parts.privacy.accountant import epsilon_after, worst_of
from tests.helpers import (
    ALL_TRAIN,
    EXACT,
    assert_same_model,
    clients_of,
    cohort_of,
    metrics_of,
    part_of,
    result_of,
    trained,
    trainer,
)

SIZES = [10, 10, 4, 3]
PRIVATE = f"{ALL_TRAIN} privacy=example model.hidden=[3] local.batch_size=4"
NOISY = f"{PRIVATE} privacy.noise=3"


def reference(history, noise=3, accountant=dp.rdp.RdpAccountant):
    events = [
        dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), n) for rate, n in history
    ]
    return accountant().compose(dp.ComposedDpEvent(events)).get_epsilon(1e-5)


def own(algorithm):
    return {"algo": {"_target_": f"{__name__}.{algorithm.__name__}"}}


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("", [3, 3, 1, 1]),
        ("algo=ditto local.epochs=2", [12, 12, 4, 4]),
        ("algo=apfl", [6, 6, 2, 2]),
        ("algo=fedrep algo.head_epochs=2", [9, 9, 3, 3]),
        ("local.epochs=5 local.max_samples=7", [2, 2, 2, 3]),
        ("system=uniform system.dropout=0.9", [3, 3, 1, 1]),
    ],
)
def test_every_step_is_charged_to_its_client(overrides, steps):
    made = trained(f"{NOISY} {overrides}", data=clients_of(SIZES))
    rates = [0.4, 0.4, 1, 1]
    assert part_of(made, "DpSgd").ledger.histories == {n: ((rates[n], 2 * count),) for n, count in enumerate(steps)}
    assert made.history[-1]["privacy/epsilon"] == max(made.by_client(np.arange(4))["privacy/epsilon"])


def test_epsilon_is_dp_accountings_and_names_its_unit_and_a_resume_is_exact(tmp_path, capsys):
    config, data = f"{EXACT} {NOISY} clients_per_round=2".replace("model.hidden=[3]", "").split(), clients_of(SIZES)
    run(*config, "rounds=4", data=data, folder=tmp_path / "whole")
    assert "per example" in next(line for line in capsys.readouterr().out.splitlines() if "epsilon" in line)
    assert (tmp_path / "whole/run.log").read_text().count("per example") == 2
    assert result_of(tmp_path / "whole")["epsilon_unit"] == "example"

    made = trainer(" ".join(config), data=data)
    visits = np.bincount(np.concatenate([cohort_of(made, round) for round in range(1, 5)]), minlength=4)
    expected = [
        reference([(min(4 / size, 1), int(-(-size // 4) * n))] * bool(n)) for size, n in zip(SIZES, visits, strict=True)
    ]
    with (tmp_path / "whole/clients.csv").open() as file:
        assert [float(row["privacy/epsilon"]) for row in csv.DictReader(file)] == pytest.approx(expected)
    assert metrics_of(tmp_path / "whole")[-1]["privacy/epsilon"] == pytest.approx(max(expected))

    run(*config, "rounds=2", data=data, folder=tmp_path / "parts", quiet=True)
    run(f"resume={tmp_path / 'parts'}", "rounds=4", data=data, quiet=True)
    assert metrics_of(tmp_path / "parts") == metrics_of(tmp_path / "whole")
    assert (tmp_path / "parts/clients.csv").read_text() == (tmp_path / "whole/clients.csv").read_text()


def test_steps_at_several_rates_compose_and_the_worst_history_is_found():
    histories = [((0.2, 3), (0.4, 2)), ((0.4, 3),), ((0.2, 30),), ((0.2, 29),)]
    assert epsilon_after(histories[0], 3, 1e-5, "rdp") == pytest.approx(reference(histories[0]))
    assert epsilon_after(histories[0], 3, 1e-5, "pld") == pytest.approx(
        reference(histories[0], 3, dp.pld.PLDAccountant)
    )
    assert worst_of(histories, 3, 1e-5, "rdp") == (pytest.approx(reference(histories[2])), histories[2])


@pytest.mark.parametrize(
    "overrides",
    ["algo=ditto clients_per_round=2", "algo=centralized", "algo=fedbuff algo.buffer=2 system=lognormal"],
)
def test_calibration_reaches_the_target_in_the_last_round(overrides):
    made = trained(f"{PRIVATE} privacy.epsilon=1 rounds=3 {overrides}", 3, data=clients_of([4, 3, 3, 2]))
    assert 0.998 < made.history[-1]["privacy/epsilon"] <= 1


class BusyInRoundTwo(FedAvg):
    def train(self, clients, server):
        return clients.fit(server.weights, work=replace(clients.context.work, epochs=9 if server.round == 2 else 1))


def test_a_run_that_would_pass_its_target_stops():
    with pytest.raises(InputError, match=r"beyond privacy\.epsilon=1"):
        trained(f"{PRIVATE} privacy.epsilon=1 rounds=3", data=clients_of([3]), **own(BusyInRoundTwo))


def test_no_two_fits_share_their_noise_and_unseeded_runs_do_not_either():
    def moves(overrides):
        made = trainer(f"{NOISY} local.batch_size=null {overrides}", data=clients_of([3]))
        clients = made.clients(np.arange(1), "batches", 1, 1.0, 0.0, use=Use.TRAINING)
        return [clients.fit(made.model).weights for _ in range(2)]

    first, second = moves("")
    assert not (first == second).any() and torch.equal(first, moves("")[0])
    assert not (moves("privacy.seeded=false")[0] == moves("privacy.seeded=false")[0]).any()


class ShortOfMemory(FedAvg):
    def train(self, clients, server):
        trained = clients.fit(server.weights)
        if len(clients) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return trained


def test_a_block_that_is_trained_again_for_lack_of_memory_is_charged_once():
    again, plain = (trained(NOISY, data=clients_of(SIZES), **node) for node in (own(ShortOfMemory), {}))
    assert part_of(again, "DpSgd").ledger.histories == part_of(plain, "DpSgd").ledger.histories
    assert_same_model(again, plain)


def test_a_packed_sweep_equals_its_runs_alone_and_its_report_names_the_unit(tmp_path):
    config = (
        f"{EXACT} privacy=example model.dropout=0.2 rounds=1 local.steps=2 partition=iid clients_per_round=2".split()
    )
    sweep(*config, "privacy.noise=3,4", folder=tmp_path / "sweep", quiet=True)
    run(*config, "privacy.noise=4", folder=tmp_path / "alone", quiet=True)
    assert metrics_of(tmp_path / "alone")[0] == pytest.approx(metrics_of(next((tmp_path / "sweep").glob("*4")))[0])
    assert "per example" in (tmp_path / "sweep/report.html").read_text()
    with (tmp_path / "sweep/summary.csv").open() as file:
        assert [row["epsilon_unit"] for row in csv.DictReader(file)] == ["example"] * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.norm=batch algo=fedbn", "BatchNorm"),
        ("algo=ifca", "loss, accuracy or features"),
        ("sampler=power_of_choice", "loss, accuracy or features"),
        ("algo=fedlc", "counts their labels"),
        ("algo=dga", "acts on the clients' training loss"),
        ("algo=fedlabels algo.burn_in=50 data.labelled_fraction=0.5", "acts on the clients' training loss"),
        ("algo=fixmatch data.labelled_fraction=0.5", "no Poisson samples"),
        ("algo=per_fedavg", "no Poisson samples"),
        ("algo=fedbabu", "when it is evaluated"),
        ("eval.finetune_steps=1", "outside of the account"),
        ("replay.fraction=0.3", "replay.fraction"),
        ("drop_non_finite=true", "drop_non_finite"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_at_the_start(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{NOISY} {overrides}", data=clients_of(SIZES))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("bptt.mode=streaming bptt.length=3", "chunked"),
        ("local.max_samples=9", "tokens"),
        ("system=uniform", "lengths"),
    ],
)
def test_what_follows_the_lengths_of_sequences_is_refused(overrides, message, sensors):
    with pytest.raises(InputError, match=message):
        trainer(f"{sensors} data.public=true privacy=example {overrides}")


def centred(step):
    loss = step.task.training_loss(step.forward(), step.batch)
    return loss.plus(step.per_client(lambda x: x.var(0, correction=0).sum(), step.forward()))


def added_in_place(clients, trained):
    weights = trained.weights.clone()
    weights += trained.mean()[:, None]
    return replace(trained, weights=weights)


LEAKS = {
    "upload": lambda clients, trained: replace(trained, uploads={"loss": trained.mean()[:, None]}),
    "memory": lambda clients, trained: replace(trained, memory={"loss": trained.mean()[:, None]}),
    "in place": added_in_place,
    "branch": lambda clients, trained: trained if trained.mean().max() < 99 else clients.fit(trained),
    "next fit": lambda clients, trained: clients.fit(trained.weights * trained.mean()[:, None]),
    "rows": lambda clients, trained: clients.federation.rows.take(clients.ids),
    "loss": lambda clients, trained: clients.fit(trained, objective=Objective(centred)),
    "variables": lambda clients, trained: clients.fit(trained, objective=Objective(variables={"v": trained.weights})),
}


@dataclass(frozen=True)
class Leaking(FedAvg):
    leak: str

    def declared_uploads(self, context):
        return [Upload("loss", (1,))]

    def train(self, clients, server):
        return LEAKS[self.leak](clients, clients.fit(server.weights))


@pytest.mark.parametrize("leak", LEAKS)
def test_a_users_algorithm_cannot_reach_the_rows_without_noise(leak):
    with pytest.raises(InputError, match="privacy=example"):
        trainer(NOISY, data=clients_of(SIZES), algo=own(Leaking)["algo"] | {"leak": leak})


class Mixing(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear, self.earlier = kind, nn.Linear(4, 3), 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        if self.kind == "mixup" and self.training:
            x = x + torch.rand_like(x) * x.flip(0)
        elif self.kind == "size":
            x = x / len(x)
        elif self.kind == "attribute":
            x, self.earlier = x + self.earlier, x.detach().mean()
        elif self.kind == "buffer" and self.training:
            self.total += x.detach().sum()
        return self.linear(x)


@pytest.mark.parametrize("kind", ["mixup", "size", "attribute", "buffer"])
def test_a_model_that_mixes_or_remembers_rows_is_refused(kind):
    with pytest.raises(InputError, match="buffer 'total'" if kind == "buffer" else "depends on other rows"):
        trainer(f"{ALL_TRAIN} privacy=example", Mixing(kind), clients_of(SIZES))


def test_a_frozen_batch_norm_is_fine():
    common = f"{NOISY} model.norm=batch params.freeze=[*norm*]"
    assert_same_model(*(trained(f"{common} engine={each}", data=clients_of(SIZES)) for each in ("loop", "stacked")))


def test_a_buffer_that_is_served_again_in_parts_is_charged_once(monkeypatch):
    config = f"{NOISY} algo=fedbuff algo.buffer=3 system=lognormal"
    plain, again = trained(config, 4, data=clients_of(SIZES)), trainer(config, data=clients_of(SIZES))
    fit, failures = again.setup.engine.fit, []

    def short_of_memory(request):
        if len(request.start.weights.unique(dim=0)) > 1:
            failures.append(request)
            raise torch.OutOfMemoryError("out of memory")
        return fit(request)

    monkeypatch.setattr(again.setup.engine, "fit", short_of_memory)
    for round in range(1, 5):
        again.advance(round)
    assert failures and part_of(again, "DpSgd").ledger.histories == part_of(plain, "DpSgd").ledger.histories
    assert_same_model(again, plain)
