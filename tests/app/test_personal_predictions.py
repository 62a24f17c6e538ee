"""Runs without a global model: nothing scores or hands out the server's untrained tensors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch

from fl_experiments import InputError, load_model, predict_file, run, sweep
from fl_experiments.algorithms import Local, Traits
from tests.helpers import LoraNet, clients_of, trainer
from tests.models.test_export import saved


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The label is the sign of `a`, and at one site its opposite. So no one model is right for all rows."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=90), "site": ["north", "south", "007"] * 30})
    frame["y"] = np.where((frame["a"] > 0) ^ (frame["site"] == "south"), "up", "down")
    frame.to_csv(file := tmp_path_factory.mktemp("table") / "d.csv", index=False)
    return file


def trained(folder, file, keys, **given):
    config = f"data=table data.path={file} data.label=y data.client=site rounds=3 optimizer.lr=0.5 engine=loop {keys}"
    return run(*config.split(), **given, folder=folder, quiet=True)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, table):
    return trained(tmp_path_factory.mktemp("alone"), table, "algo=local select.metric=val/loss")


@dataclass(frozen=True)
class OwnBias(Local):
    traits = Traits(plain_sgd=True)  # it does not say `personal`

    def kept_by_clients(self, layout):
        return {"head.bias"}


@pytest.mark.parametrize(
    ("algo", "has_global_model"),
    [
        *((name, False) for name in ("local", "fedproto", "fedper", "lg_fedavg", "fedbn", "fedrep", "fedsa_lora")),
        ("fedbuff +algo@algo.client=fedper", False),
        (f"local algo._target_={__name__}.OwnBias", False),
        *((name, True) for name in ("fedbabu", "ffa_lora", "ifca", "ditto", "fedper algo.personal_layers=0")),
    ],
)
def test_only_a_whole_model_is_scored(algo, has_global_model):
    made = trainer(f"algo={algo} engine=loop", LoraNet(), clients_of([20, 20]))
    metrics = made.evaluate(0).metrics
    assert ("val/accuracy" in metrics, "test/loss" in metrics) == (has_global_model, has_global_model)
    assert has_global_model or "test/personal/accuracy" in metrics


@pytest.mark.parametrize("algo", ["local", "fedproto", "fedper"])
def test_each_row_gets_its_own_clients_model(tmp_path, table, algo):
    done = trained(tmp_path, table, f"algo={algo}")
    found = predict_file(tmp_path, table)
    labels = pd.read_csv(table)["y"]
    rows = pd.read_csv(tmp_path / "split.csv").query("role == 'test'")["row"].astype(int)
    loss = -np.log([found[f"p({labels[row]})"][row] for row in rows]).mean()
    assert loss == pytest.approx(done.metrics["test/personal/loss"], rel=1e-4)
    assert (found["prediction"] == labels)[rows].mean() == pytest.approx(done.metrics["test/personal/accuracy"])


def test_steps_stay_in_order_when_clients_take_turns(tmp_path):
    rows = [{"trial": n % 12, "site": "ab"[n % 2], "a": np.sin(n), "y": "pq"[n % 5 > 2]} for n in range(30)]
    pd.DataFrame(rows).to_csv(file := tmp_path / "d.csv", index=False)
    folder = trained(tmp_path / "run", file, "algo=local data=sequences data.sequence=trial rounds=1").folder
    found, by_a, by_b = (predict_file(folder, file, id_column="site", client=name) for name in (None, "a", "b"))
    pd.testing.assert_frame_equal(found, by_a.where(by_a["site"] == "a", by_b), atol=1e-6)


def test_arrays_name_their_clients_too(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez(file := tmp_path / "d.npz", x=x, y=np.arange(40) // 2 % 2, client=np.arange(40) % 2 + 5)
    folder = run("data=arrays", f"data.path={file}", "algo=local", "rounds=1", folder=tmp_path / "r", quiet=True).folder
    expected = load_model(folder, client=6)(torch.tensor(x[1::2]).float()).softmax(1)[:, 1]
    assert predict_file(folder, file)["p(1)"][1::2].tolist() == pytest.approx(expected.tolist(), abs=1e-6)


def test_the_records_have_only_personal_scores(alone):
    assert alone.result["select"]["metric"] == "val/personal/loss"
    names = [*alone.metrics, *pd.read_csv(alone.folder / "clients.csv").columns]
    assert {name.split("/")[1] for name in names if name.startswith(("val/", "test/"))} == {"personal"}


def test_a_sweep_compares_by_the_personal_scores(tmp_path, table):
    config = f"data=table data.path={table} data.label=y data.client=site rounds=1 engine=loop algo=fedavg,local"
    study = sweep(*config.split(), folder=tmp_path, quiet=True)
    assert study.table["test_mean"][1] == study.runs["best/test/personal/accuracy"][1]
    assert study.runs["best/test/accuracy"].isna().tolist() == [False, True]


def test_every_other_way_to_the_model_is_refused(alone, table, tmp_path):
    pd.read_csv(table).drop(columns="site").to_csv(tmp_path / "new.csv", index=False)
    uses = [
        lambda: alone.model(torch.zeros(1, 1)),
        lambda: trained(tmp_path / "given", table, "", model=alone.model),
        lambda: load_model(alone.folder),
        lambda: load_model(alone.folder, best=True),
        lambda: predict_file(alone.folder, tmp_path / "new.csv"),
        lambda: trained(tmp_path / "on", table, f"init_from={alone.folder}"),
        lambda: trained(tmp_path / "on", table, f"init_from={alone.folder}/checkpoints/best.safetensors"),
    ]
    for use in uses:
        with pytest.raises(InputError, match=r"no global model.*client="):
            use()

    # The ways that the messages name
    assert len(predict_file(alone.folder, tmp_path / "new.csv", client="007")) == 90
    weights = load_model(alone.folder, client="007").state_dict()
    torch.save(weights, tmp_path / "client.pt")
    started = trained(tmp_path / "on", table, f"init_from={tmp_path / 'client.pt'} rounds=0")
    torch.testing.assert_close(started.model.state_dict(), weights)


def test_a_row_without_a_trained_model_is_refused(alone, table, tmp_path):
    (tmp_path / "new.csv").write_text("a,site\n1,north\n1,west\n")
    with pytest.raises(InputError, match="no client 'west'"):
        predict_file(alone.folder, tmp_path / "new.csv")
    held_out = trained(tmp_path / "held", table, "algo=local data.holdout_clients=[south] rounds=1")
    with pytest.raises(InputError, match="'south' had not trained"):
        predict_file(held_out.folder, table)


def test_a_files_clients_are_not_those_of_another_partition(table, tmp_path):
    pd.read_csv(table).assign(site=[0, 1] * 45).to_csv(file := tmp_path / "d.csv", index=False)
    folder = trained(tmp_path / "run", file, "algo=local partition=iid partition.clients=2 rounds=1").folder
    with pytest.raises(InputError, match="no global model"):
        predict_file(folder, file)


def test_only_a_clients_adapter_is_exported(tmp_path, verses):
    config = f"{verses} model=hf_causal_lm model.name={saved('llama', tmp_path / 'base')} model.lora.rank=2"
    done = run(*config.split(), "algo=fedsa_lora", "rounds=1", folder=tmp_path / "run", quiet=True)
    folder = done.folder
    with pytest.raises(InputError, match="no global model"):
        done.model.export_adapter(folder / "adapter")
    assert not (folder / "pretrained").exists() and not (folder / "adapter").exists()
    load_model(folder, client="r0").export_adapter(tmp_path / "own")
    assert (tmp_path / "own/adapter_model.safetensors").exists()
