"""A user's task gets one client's rows for one step as a batch, unless it treats rows apart. Its draws are keyed."""

import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fl_experiments import Classification, InputError, Loss, Task, from_tensors, run, sweep
from tests.examples import write_files
from tests.helpers import ALL_TRAIN, ROOT, assert_same_model, clients_of, metrics_of, result_of, trained, trainer

pytestmark = pytest.mark.usefixtures("without_drawing")

CLIENT = np.repeat(np.arange(3), [23, 14, 18])
X = torch.randn(55, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
X[:, 0] = torch.from_numpy(CLIENT)  # so that a task can tell whose rows it has
DATA = from_tensors(X, torch.arange(55) % 3, client=CLIENT)
WORLD = "local.batch_size=4 model=linear"


def own(task, **keys):
    return {"_target_": f"{__name__}.{task.__name__}", **keys}


def mixed(values, share=0.7):
    return share * values + (1 - share) * values.roll(1, 0)


class Suspicious(Classification):
    """Fails on a batch with the rows of two clients, or with more rows than a step has. Trials may repeat rows."""

    def check(self, batch, most):
        assert len(batch["x"][:, 0].unique()) == 1
        assert len(batch["x"].unique(dim=0)) <= most

    def prepare(self, batch, training):
        self.check(batch, 4 if training else 23)
        return batch

    def loss(self, output, batch):
        self.check(batch, 23)
        return super().loss(output, batch)


@pytest.mark.parametrize("overrides", ["", "algo=ditto eval.finetune_steps=2", "algo=per_fedavg", "local.epochs=3"])
def test_a_task_sees_one_clients_rows_of_one_step(overrides):
    ours, plain = (trained(f"{WORLD} {overrides}", 2, data=DATA, **task) for task in ({"task": own(Suspicious)}, {}))
    assert ours.setup.engine.name == "loop"
    assert_same_model(ours, plain)
    assert ours.evaluate(2).metrics == pytest.approx(plain.evaluate(2).metrics)


class Mixup(Classification):
    def prepare(self, batch, training):
        return batch | {"x": mixed(batch["x"])} if training else batch


@pytest.mark.parametrize("overrides", ["", "algo=centralized"])
def test_mixup_trains_as_by_hand(overrides):
    data = from_tensors(X[:9], torch.arange(9) % 3, client=[0] * 9)
    model = nn.Linear(4, 3).double()
    made = trained(f"{ALL_TRAIN} local.batch_size=4 {overrides}", 1, model, data, task=own(Mixup))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for planned in made.clients(np.array([0]), "batches", 1, 0.1, 0).plan.of(0):
        rows = torch.from_numpy(planned[planned >= 0])
        optimizer.zero_grad()
        F.cross_entropy(model(mixed(X[rows])), rows % 3).backward()
        optimizer.step()
    torch.testing.assert_close(made.model.weights, nn.utils.parameters_to_vector(model.parameters()))


class SoftLabels(Classification):
    """In training `y` has another form, and there is a further column. Neither changes the loss."""

    def prepare(self, batch, training):
        if not training:
            return batch
        return batch | {"y": F.one_hot(batch["y"], 3).to(batch["x"]), "share": torch.ones_like(batch["x"][:, 0])}

    def training_loss(self, output, batch):
        return Loss(F.cross_entropy(output, batch["y"], reduction="none"), batch["share"])


@pytest.mark.parametrize("overrides", ["engine=stacked", "algo=centralized", "privacy=example privacy.noise=0.5"])
def test_training_may_have_batches_of_another_form(overrides):
    config = f"{WORLD} {overrides}"
    ours = trained(config, 1, data=DATA, task=own(SoftLabels))
    if "privacy" in overrides:  # the noise on a user's own data need not repeat
        assert ours.history[0]["privacy/epsilon"] == trained(config, 1, data=DATA).history[0]["privacy/epsilon"]
    else:
        assert_same_model(ours, trained(config, 1, data=DATA))


class Changed(Classification):
    """Applies one of `CHANGES` in one of its methods."""

    def __init__(self, spec, criterion, method, change):
        super().__init__(spec, criterion, {"term": 1.0} if method == "auxiliary" else {})
        self.method = method
        self.change = CHANGES[change]

    def at(self, method, values, batch):
        return self.change(values, batch) if method == self.method else values

    def prepare(self, batch, training):
        return batch | {"x": self.at("prepare", batch["x"], batch)}

    def forward(self, model, batch):
        return model(self.at("forward", batch["x"], batch))

    def loss(self, output, batch):
        return super().loss(self.at("loss", output, batch), batch)

    def auxiliary(self, name, output, batch):
        return self.at("auxiliary", output, batch).square().mean(1)

    def measure(self, output, batch):
        return super().measure(self.at("measure", output, batch), batch)


CHANGES = {
    "by row": lambda x, batch: F.normalize(x, dim=1) * x.new_tensor(2.0) + F.one_hot(batch["y"], x.shape[1]).to(x),
    "neighbours": lambda x, batch: mixed(x),
    "labels of neighbours": lambda x, batch: x + batch["y"].flip(0)[:, None],
    "a statistic without effect yet": lambda x, batch: x + 0 * x.mean(0),
    "the largest label": lambda x, batch: x / (1 + batch["y"].max()),
    "rarely": lambda x, batch: torch.where(batch["key"][:, None] % 1000 == 999, x.roll(1, 0), x),
    "a branch on values": lambda x, batch: mixed(x) if 999 in (batch["key"] % 1000).tolist() else x,
    "the place in the batch": lambda x, batch: x + torch.arange(len(x))[:, None],
    "full batches only": lambda x, batch: mixed(x) if len(x) == 4 else x,
    "torch's draws": lambda x, batch: x + torch.randint(3, x.shape),
    "NumPy's draws": lambda x, batch: x * np.random.beta(2, 2),
    "Python's draws": lambda x, batch: 2 * x if random.random() < 0.01 else x,
}


@pytest.mark.parametrize(
    ("method", "change"),
    [
        *(("prepare", change) for change in CHANGES if change != "by row"),
        *(
            (method, change)
            for method in ("forward", "loss", "auxiliary", "measure")
            for change in ("labels of neighbours", "NumPy's draws")
        ),
    ],
)
def test_a_task_that_mixes_rows_or_draws_is_not_stacked(method, change):
    with pytest.raises(InputError, match=r"cannot run this: (in )?the task(?! cannot be watched)"):
        trainer(f"{WORLD} engine=stacked", data=DATA, task=own(Changed, method=method, change=change))


@pytest.mark.parametrize("method", ["prepare", "forward", "loss", "auxiliary", "measure"])
def test_a_task_that_treats_rows_apart_is_stacked(method):
    task = own(Changed, method=method, change="by row")
    loop, stacked = (trained(f"{WORLD} engine={engine}", 1, data=DATA, task=task) for engine in ("loop", "stacked"))
    assert_same_model(loop, stacked)
    assert loop.evaluate(1).metrics == pytest.approx(stacked.evaluate(1).metrics)


class Penalty(Classification):
    def __init__(self, spec, criterion, model):
        super().__init__(spec, criterion)
        self.model = model

    def loss(self, output, batch):
        return super().loss(output, batch).plus(sum(each.square().sum() for each in self.model.parameters()), 0.05)


def test_a_task_that_reads_the_models_weights_gets_its_clients():
    penalised = trained(WORLD, 2, data=DATA, task=own(Penalty))
    assert_same_model(penalised, trained(f"{WORLD} optimizer.weight_decay=0.1", 2, data=DATA))


class Drawing(Classification):
    """Draws in each of its methods, from every kind of generator."""

    def __init__(self, spec, criterion):
        super().__init__(spec, criterion)
        self.own = np.random.default_rng(), torch.Generator(), random.Random()
        self.offset = np.random.rand()

    def noise(self):
        shared = torch.rand(()).item() + np.random.rand() + random.random()
        return shared + self.own[0].random() + torch.rand((), generator=self.own[1]).item() + self.own[2].random()

    def prepare(self, batch, training):
        return batch | {"x": mixed(batch["x"], self.noise() / 6) + self.offset}

    def forward(self, model, batch):
        return model(batch["x"] + self.noise() / 6)

    def loss(self, output, batch):
        return super().loss(output * self.noise() / 3, batch)

    def measure(self, output, batch):
        return super().measure(output * self.noise(), batch)

    def metrics(self, columns):
        return super().metrics(columns) | {"drawn": self.noise()}


@pytest.fixture
def own_tasks(tmp_path):
    """The arguments with which a run finds this file's tasks."""
    (tmp_path / "task").mkdir()
    for task in (Drawing, Projecting):
        (tmp_path / f"task/{task.__name__.lower()}.yaml").write_text(f"_target_: {__name__}.{task.__name__}")
    return {"data": DATA, "config_dir": tmp_path, "quiet": True}


@pytest.mark.parametrize(
    "overrides", ["algo=ditto eval.finetune_steps=1", "algo=centralized", "algo=fedsam clients_per_round=2"]
)
def test_draws_depend_on_no_block_evaluation_or_resume(overrides, own_tasks, tmp_path):
    common = f"{WORLD} task=drawing device.threads=1 device.dtype=float64 {overrides}".split()
    whole = run(*common, "rounds=3", "eval.every=3", folder=tmp_path / "whole", **own_tasks)
    broken = run(*common, "rounds=2", "engine.block=1", folder=tmp_path / "broken", **own_tasks)
    run(f"resume={broken.folder}", "rounds=3", f"trust=[{__name__}]", data=DATA, quiet=True)
    assert metrics_of(broken.folder)[-1] == pytest.approx(metrics_of(whole.folder)[-1], rel=1e-9)


class Noting(Classification):
    def prepare(self, batch, training):
        return batch | {"drawn": torch.full_like(batch["x"][:, 0], torch.rand(()).item() + np.random.rand())}

    def loss(self, output, batch):
        DRAWN.append(batch["drawn"][0].item())
        return super().loss(output, batch)


DRAWN = []


def test_each_step_client_round_and_seed_draws_anew():
    found = []
    for seed in (0, 1):
        made = trainer(f"{WORLD} {ALL_TRAIN} seed={seed}", data=DATA, task=own(Noting))
        DRAWN.clear()
        made.advance(1)
        made.advance(2)
        found += DRAWN
    assert len(set(found)) == len(found) == 2 * 2 * (6 + 4 + 5)


class Projecting(Classification):
    """It treats rows apart, but each seed gives it another constant."""

    def __init__(self, spec, criterion):
        super().__init__(spec, criterion)
        self.matrices = [torch.randn(4, 4)]

    def prepare(self, batch, training):
        return batch | {"x": batch["x"] @ self.matrices[0].to(batch["x"])}


@pytest.mark.parametrize("task", ["drawing", "projecting"])
def test_a_sweeps_other_jobs_change_nothing(task, own_tasks, tmp_path):
    common = f"{WORLD} task={task} device.threads=1 device.dtype=float64 rounds=2".split()
    alone = run(*common, "seed=1", folder=tmp_path / "alone", **own_tasks)
    sweep(*common, "seed=0,1", folder=tmp_path / "sweep", **own_tasks)
    [job] = (tmp_path / "sweep").glob("*seed-1*")
    assert metrics_of(job)[-1] == pytest.approx(metrics_of(alone.folder)[-1], rel=1e-9)


PRIVATE = f"{WORLD} privacy=example privacy.noise=1"


def test_dp_sgd_refuses_mixup():
    with pytest.raises(InputError, match=r"Mixup\.prepare mixes the rows"):
        trainer(PRIVATE, data=DATA, task=own(Mixup))


class Sly(Classification):
    """It mixes only where the trial does not look."""

    def prepare(self, batch, training):
        return batch | {"x": mixed(batch["x"])} if len(batch["x"]) < 6 else batch


def test_dp_sgd_prepares_each_row_by_itself_all_the_same():
    made = trainer(PRIVATE, data=DATA, task=own(Sly))
    sizes = []
    prepare = made.context.task.prepare

    def recording(batch, training):
        sizes.append(len(batch["x"]))
        return prepare(batch, training)

    made.context.task.prepare = recording
    made.advance(1)
    assert set(sizes) == {1}


class Unseeded(Classification):
    def prepare(self, batch, training):
        return batch | {"x": batch["x"] + np.random.default_rng().random()}


class Remembering(Classification):
    seen = 0

    def prepare(self, batch, training):
        self.seen += 1
        return batch | {"x": batch["x"] * self.seen}


class Doubling(Classification):
    def prepare(self, batch, training):
        return {name: torch.cat([column, column]) for name, column in batch.items()}


class Averaging(Classification):
    def loss(self, output, batch):
        return Loss(F.cross_entropy(output, batch["y"]), torch.tensor(1.0))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Unseeded, "other results each time"),
        (Remembering, "Keep no state"),
        (Doubling, "Keep the number of rows"),
        (Averaging, "one value for each row"),
    ],
)
def test_what_no_engine_can_keep_is_refused_at_the_start(task, message):
    with pytest.raises(InputError, match=message):
        trainer(WORLD, data=clients_of([9, 9]), task=own(task))


class Unmeasured(Task):
    pass


def test_a_backdoor_without_accuracy_is_refused_at_the_start():
    with pytest.raises(InputError, match="backdoor needs a task that measures accuracy"):
        trainer("faults.kind=backdoor faults.fraction=0.5 eval.every=50", data=DATA, task=own(Unmeasured))


def test_the_docs_example_selects_its_lowest_brier_score(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_files(ROOT / "docs/extending.md", tmp_path)
    code, output, _ = cli("--config-dir mine task=mixup select.metric=val/brier rounds=2 hydra.run.dir=run")
    assert code == 0
    assert "Engine: loop, because" in output
    lowest = min(each["val/brier"] for each in metrics_of(tmp_path / "run"))
    assert result_of(tmp_path / "run")["best"]["metrics"]["val/brier"] == lowest
