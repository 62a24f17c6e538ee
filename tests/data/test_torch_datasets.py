import itertools
import logging
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import fl_experiments as fl
from fl_experiments import InputError, from_dataset, from_tensors
from fl_experiments.data.partitions import Iid
from fl_experiments.data.roles import Splitting
from fl_experiments.data.splitting import federate
from fl_experiments.engines import choice
from tests.helpers import ALL_TRAIN, assert_same_model, metrics_of, result_of, trained, trainer

X = torch.randn(60, 12, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
CLIENT = np.repeat(["a", "b", "c"], [11, 20, 29])
SHARED = np.random.default_rng()


class FromFunction(torch.utils.data.Dataset):
    """Rows from a function of their number."""

    def __init__(self, row, size=60, **attributes):
        vars(self).update(attributes, row=row, size=size, read=[])

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.read.append(row)
        return self.row(row)


class Noisy(torch.utils.data.Dataset):
    """Adds a draw from every kind of generator to a row, and records the draws."""

    def __init__(self):
        self.own = torch.Generator()
        self.draws = []

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        draws = [torch.rand(()).item(), np.random.rand(), random.random(), SHARED.random()]
        draws.append(torch.rand((), generator=self.own).item())
        self.draws.append((row, *draws))
        return X[row] + torch.tensor(draws).repeat(3)[:12], Y[row]


def noisy():
    """Three clients of 5, 8 and 11 rows."""
    return from_dataset(Subset(Noisy(), range(24)), client=np.repeat(["a", "b", "c"], [5, 8, 11]))


def test_plain_rows_train_as_the_same_tensors_do():
    rows = TensorDataset(X, Y)
    held = {"val": Subset(rows, range(40, 50)), "test": (Subset(rows, range(50, 60)), CLIENT[:10])}
    lazy = trained(data=from_dataset(Subset(rows, range(40)), client=CLIENT[:40], **held))
    held = {"val": (X[40:50], Y[40:50]), "test": (X[50:], Y[50:], CLIENT[:10])}
    plain = trained(data=from_tensors(X[:40], Y[:40], client=CLIENT[:40], **held))
    assert_same_model(lazy, plain)
    assert np.array_equal(lazy.setup.federation.role, plain.setup.federation.role)


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_each_visit_has_new_draws_and_each_evaluation_the_same(engine):
    rows = Noisy()
    made = trainer(
        f"{ALL_TRAIN} engine={engine} local.epochs=2 local.batch_size=4", data=from_dataset(rows, client=CLIENT)
    )
    made.advance(1)  # which also tries the engine out
    rows.draws.clear()
    made.advance(2)
    made.advance(3)
    numbers, *sources = zip(*rows.draws, strict=True)
    assert sorted(numbers) == sorted([*range(60)] * 4)
    assert [len(set(draws)) for draws in sources] == [240] * 5
    first = made.setup.federation.rows.take(np.arange(60))["x"]
    assert torch.equal(made.setup.federation.rows.take(np.array([7, 3]))["x"], first[[7, 3]])
    assert len((first - X)[:, 0].unique()) == 60


def frozen_front():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    ("keys", "model"),
    [
        ("local.batch_size=4 local.epochs=2", None),
        ("local.batch_size=4 local.steps=2 model.hidden=[1400]", None),  # plain rows would get a first layer in factors
        ("local.batch_size=4", frozen_front),
        ("faults.kind=label_flip faults.fraction=0.4 shift=noise", None),
        ("privacy=example privacy.noise=1 data.public=true local.batch_size=4", None),
        ("algo=fixmatch", None),
    ],
)
def test_draws_depend_on_no_engine_block_or_thread(keys, model, monkeypatch):
    monkeypatch.setattr(choice, "PYTHON_PRODUCTS", {"stacked": 1, "loop": 1})
    data = noisy()
    loop = trained(f"{keys} engine=loop", model=model and model(), data=data)
    threads = torch.get_num_threads()
    try:
        stacked = trained(f"{keys} engine=stacked engine.block=2 device.threads=2", model=model and model(), data=data)
    finally:
        torch.set_num_threads(threads)
    assert_same_model(stacked, loop)


class OwnTask(fl.Classification):
    pass


def test_draws_reach_rows_through_views_and_a_task_of_ones_own():
    rows = Noisy()
    task = {"_target_": f"{__name__}.OwnTask"}
    made = trainer(f"{ALL_TRAIN} shift=noise engine=loop", data=from_dataset(rows, client=CLIENT), task=task)
    rows.draws.clear()
    made.advance(1)
    made.advance(2)
    assert len(set(rows.draws)) == 120


def test_reading_leaves_the_callers_generators_alone():
    torch.manual_seed(5)
    expected = torch.rand(2)
    torch.manual_seed(5)
    noisy()
    assert torch.equal(torch.rand(2), expected)


def test_a_run_resumes_exactly_and_notices_other_transforms(tmp_path):
    def run(rounds, folder, data):
        return fl.run(f"rounds={rounds}", "model.dropout=0.2", data=data, folder=tmp_path / folder, quiet=True)

    run(3, "whole", noisy())
    run(1, "parts", noisy())
    run(3, "parts", noisy())
    assert metrics_of(tmp_path / "parts")[-1] == metrics_of(tmp_path / "whole")[-1]
    rows = FromFunction(lambda row: (X[row], Y[row]))
    data = from_dataset(rows, client=CLIENT)
    run(1, "edited", data)
    rows.row = lambda row: (2 * X[row], Y[row])
    with pytest.raises(InputError, match="content of the data has changed"):
        run(2, "edited", data)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(2, 3)
        self.head = nn.Linear(15, 2)

    def forward(self, signal, word):
        return self.head(torch.cat([signal.flatten(1), self.words(word)], 1))


WORD = torch.arange(60) % 2


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (lambda n: (X[n], WORD[n], WORD[n]), {}),
        (lambda n: ((X[n].numpy(), n % 2), n % 2), {}),
        (lambda n: {"word": WORD[n], "label": WORD[n], "signal": X[n].tolist()}, {}),
        (lambda n: ({"signal": X[n], "word": WORD[n]}, "ny"[n % 2]), {}),
        (lambda n: (n % 2, "a.png", WORD[n], X[n]), {"label": 0, "inputs": [3, 2]}),
    ],
)
def test_several_inputs_take_a_step_of_plain_pytorch(row, keys):
    data = from_dataset(FromFunction(row), client=[0] * 60, **keys)
    made = trained(f"{ALL_TRAIN} local.batch_size=60 optimizer.lr=0.5", 1, TwoInputs(), data)
    plain = TwoInputs().double()
    nn.functional.cross_entropy(plain(X.double(), WORD), WORD).backward()
    expected = torch.cat([(each - 0.5 * each.grad).flatten() for each in plain.parameters()])
    torch.testing.assert_close(made.model.weights, expected)


def test_the_returned_model_prepares_the_first_of_several_inputs(tmp_path):
    images = X.view(60, 1, 3, 4)
    data = from_dataset(FromFunction(lambda n: {"signal": images[n], "word": WORD[n], "y": Y[n]}), client=CLIENT)
    keys = "rounds=1", "augment.mean=[3]"
    model = fl.run(*keys, model=TwoInputs(), data=data, folder=tmp_path, quiet=True).model
    expected = model.forward(images - 3, WORD)
    for output in (model(images, WORD), model(word=WORD, signal=images), model(images, word=WORD)):
        torch.testing.assert_close(output, expected)
    with pytest.raises(InputError, match=r"take signal=float of the shape \[1, 3, 4\], word=int64"):
        trainer(data=data)


def test_ids_stay_whole_and_get_no_noise():
    data = from_dataset(TensorDataset(torch.arange(180).view(60, 3), Y), client=CLIENT)
    model = nn.Sequential(nn.Embedding(180, 2), nn.Flatten(), nn.Linear(6, 2))
    assert_same_model(trained("engine=auto", 1, model, data), trained("engine=loop", 1, model, data))
    for keys, message in (("shift=noise", "these are tokens"), ("algo=fixmatch", "these are whole numbers")):
        with pytest.raises(InputError, match=message):
            trained(keys, 1, model, data)


def test_prediction_reads_a_dataset_as_evaluation_does(tmp_path):
    test = Subset(Noisy(), range(30, 60))
    data = from_dataset(Subset(Noisy(), range(30)), test=test)
    result = fl.run("rounds=2", "partition.clients=2", "engine=loop", data=data, folder=tmp_path / "run", quiet=True)
    found = fl.predict_file(result.folder, test)
    chances = found[["p(0)", "p(1)"]].to_numpy()[np.arange(30), Y[30:]]
    assert -np.log(chances).mean() == pytest.approx(result.metrics["test/loss"], rel=1e-5)
    np.savez(tmp_path / "new.npz", x=X)
    unlabelled = fl.predict_file(result.folder, FromFunction(lambda n: X[n]))
    assert unlabelled.equals(fl.predict_file(result.folder, tmp_path / "new.npz"))
    Image.new("L", (3, 4)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="whose own code prepared the inputs"):
        fl.predict_file(result.folder, tmp_path / "a.png")


def test_listed_labels_spare_reading_unless_they_are_wrong():
    rows = FromFunction(lambda n: (torch.zeros(2), n % 3), 3000, targets=[n % 3 for n in range(3000)], classes=[*"xyz"])
    data = from_dataset(ConcatDataset([Subset(rows, range(2999, 999, -1)), Subset(rows, [4])]))
    assert len(set(rows.read)) <= 64 and data.classes.tolist() == [n % 3 for n in [*range(2999, 999, -1), 4]]
    assert data.encode([0], None)[1].names == ("x", "y", "z")
    assert from_dataset(FromFunction(lambda n: (X[n], 1 - Y[n]), targets=Y)).classes.tolist() == (1 - Y).tolist()
    rows.targets[1] = 0
    with pytest.raises(InputError, match=r"train\[1\] gives another class"):
        trainer(data=from_dataset(rows))


def test_clients_and_groups_by_key_by_attribute_or_by_dataset():
    by_key = from_dataset(
        FromFunction(lambda n: {"x": X[n], "y": Y[n], "at": CLIENT[n], "id": n // 2}), client="at", group="id"
    )
    by_attribute = from_dataset(FromFunction(lambda n: (X[n], Y[n]), at=CLIENT), client="at")
    by_dataset = from_dataset({name: TensorDataset(X[name == CLIENT], Y[name == CLIENT]) for name in "abc"})
    for data in (by_key, by_attribute, by_dataset):
        assert [data.client_names[number] for number in data.client] == CLIENT.tolist()
    assert (by_key.group[::2] == by_key.group[1::2]).all() and len(set(by_key.group)) == 30


class Pictures(torch.utils.data.Dataset):
    def __init__(self, numbers, transform):
        self.numbers = numbers
        self.transform = transform

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, row):
        number = self.numbers[row]
        pixels = np.random.default_rng(number).integers(256, size=(6 + number % 3, 6, 3), dtype=np.uint8)
        return self.transform(Image.fromarray(pixels)), number % 2


def split(dataset):
    return federate(dataset, Iid(clients=2), Splitting(), 0)


def test_copies_are_found_behind_different_transforms():
    def plain(image):
        return image.resize((5, 5))

    train = Pictures(range(80), lambda image: plain(image.rotate(random.uniform(0, 90))))
    assert split(from_dataset(train, test=Pictures(range(80, 100), plain))).spec.shape == (3, 5, 5)
    with pytest.raises(InputError, match="10 of the 20 test rows are copies"):
        split(from_dataset(train, test=Pictures(range(70, 90), plain)))
    with pytest.raises(InputError, match="10 of the 20 test rows are copies"):
        split(from_dataset(Subset(Noisy(), range(50)), test=Subset(Noisy(), range(40, 60))))


def test_a_mask_changes_with_its_image():
    def flipped(n):
        image = X[n].view(1, 3, 4).flip(-1) if random.random() < 0.5 else X[n].view(1, 3, 4)
        return image, image[0] > 0

    rows, spec = from_dataset(FromFunction(flipped), task="multilabel").encode([0], None)
    batch = rows.draw(np.zeros(20, np.int64), np.arange(20, dtype=np.uint64))
    assert (spec.target, len(batch["y"].unique(dim=0))) == ("multilabel", 2)
    assert torch.equal(batch["y"].bool(), batch["x"].flatten(1) > 0)


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("train", "keys", "message"),
    [
        (
            FromFunction(lambda n: (torch.zeros(3 + (n == 501)), n % 2), 999),
            {},
            r"train\[501\]: .* shape \[4\], but .* \[3\]",
        ),
        (
            FromFunction(lambda n: (X[n], 1 // (n - 7) % 2)),
            {},
            r"train\[7\] cannot be loaded: ZeroDiv.*test_torch_datasets",
        ),
        (FromFunction(lambda n: (X[n] / (n != 9), Y[n])), {}, r"train\[9\]: the input 0 must hold finite"),
        (FromFunction(lambda n: (X[n] + np.random.default_rng().random(), Y[n])), {}, "no run would repeat"),
        (FromFunction(lambda n: (X[n] + next(COUNTER), Y[n])), {}, "no run would repeat"),
        (FromFunction(lambda n: (X[n], "a.png", Y[n])), {}, "the entry 1 is a str.*inputs="),
        (FromFunction(lambda n: {"x": X[n], "kind": Y[n]}), {}, "keys 'x', 'kind'.*label="),
        (FromFunction(lambda n: (X[n], Y[n]) if n != 5 else X[n]), {}, r"train\[5\] has no entry 1"),
        (FromFunction(lambda n: (X[n], Y[n], Y[n]) if n == 5 else (X[n], Y[n])), {}, r"train\[5\] has 3 entries"),
        (FromFunction(lambda n: X[n]), {}, "needs an input beside its label"),
        (FromFunction(lambda n: (X[n], Y[n]), 0), {}, "has no rows"),
        (DataLoader(TensorDataset(X, Y)), {}, "is a DataLoader"),
        (torch.utils.data.ChainDataset([]), {}, "__len__ and __getitem__"),
        (TensorDataset(X, Y), {"client": [1, 2]}, "each of the 60 rows"),
        (TensorDataset(X, Y), {"test": TensorDataset(X[:, :5], Y)}, r"test\[0\]: .* shape \[5\]"),
        (TensorDataset(X, Y), {"test": (X, Y)}, "use from_tensors"),
        (
            FromFunction(lambda n: (X[n], Y[n]), targets=Y, classes=["cat", "dog"]),
            {"test": FromFunction(lambda n: (-X[n], 0), 5, targets=[0] * 5, classes=["dog"])},
            "differ in their attribute classes",
        ),
    ],
)
def test_bad_datasets_are_refused_before_training(train, keys, message):
    with pytest.raises(InputError, match=message):
        trainer(data=from_dataset(train, **keys))


def test_a_private_run_does_not_quote_a_rows_error():
    rows = FromFunction(lambda n: (X[n], Y[n]))
    made = trainer("privacy=central privacy.noise=1 engine=loop", data=from_dataset(rows, client=CLIENT))
    rows.row = lambda n: int("Jane Doe")
    with pytest.raises(InputError, match="ValueError: <private>"):
        made.setup.federation.rows.take(np.arange(1))


def test_scoring_rows_with_random_transforms_is_announced(caplog):
    with caplog.at_level(logging.WARNING):
        from_dataset(TensorDataset(X, Y))
        assert not caplog.text
        noisy()
    assert "one fixed draw" in caplog.text


FROM_A_FILE = """
import os, time
import numpy as np
import torch

class FromAFile(torch.utils.data.Dataset):
    def __init__(self):
        self.file = open("rows.bin", "rb", buffering=0)
        self.order = torch.randperm(60)
        self.pid = os.getpid()

    def __len__(self):
        return 60

    def __getitem__(self, row):
        self.file.seek(48 * int(self.order[row]))
        time.sleep(0.0003 * (self.pid != os.getpid()))
        x = torch.tensor(np.frombuffer(self.file.read(48), np.float32))
        return x + 0.1 * torch.randn(12), int(x[0] > 0)
"""


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.usefixtures("without_drawing")
def test_a_class_as_a_target_gives_the_same_in_a_sweeps_processes(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine/data").mkdir(parents=True)
    Path("mine/from_a_file.py").write_text(FROM_A_FILE)
    Path("mine/data/own.yaml").write_text("defaults: [/data/_splitting@_here_]\n_target_: from_a_file.FromAFile\n")
    X.numpy().tofile("rows.bin")
    keys = "--config-dir mine data=own partition=iid partition.clients=3 rounds=3 device.dtype=float64"
    assert cli(keys, "-m seed=0,1 hydra.launcher.processes=2 hydra.sweep.dir=sweep")[0] == 0
    assert cli(keys, "seed=1 hydra.run.dir=alone")[0] == 0
    job = max(Path("sweep").rglob("result.json")).parent
    assert result_of(job)["fingerprint"] == result_of(Path("alone"))["fingerprint"]
    assert metrics_of(job)[-1] == pytest.approx(metrics_of(Path("alone"))[-1])
