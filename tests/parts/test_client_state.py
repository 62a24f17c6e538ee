import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl_experiments import load_model, predict_file, run
from fl_experiments.records import checkpoints, client_state
from fl_experiments.records.client_state import ClientState
from tests.helpers import ROOT, metrics_of

ROUNDS = st.lists(st.tuples(st.sets(st.integers(0, 11), max_size=8), st.booleans()), min_size=1, max_size=10)


@given(rounds=ROUNDS, budget=st.sampled_from([0, 4000, 1e9]))
def test_it_is_a_dict_whatever_is_spilled_and_whenever_a_checkpoint_is_written(tmp_path_factory, rounds, budget):
    folder = tmp_path_factory.mktemp("run")
    everyone = np.arange(12)
    nothing = torch.zeros(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client_state, "SHARD_BYTES", 2100)  # four values
        store = ClientState(budget)
        expected = torch.zeros(12, 3)
        noted = []
        for number, (clients, at_once) in enumerate(rounds):
            ids = np.array(sorted(clients), np.int64)
            values = torch.rand(len(clients), 3)
            store.store("x", ids, values)
            assert torch.equal(store.recall("x", everyone, nothing), expected)
            store.commit()
            expected = expected.index_copy(0, torch.from_numpy(ids), values)
            assert torch.equal(store.recall("x", everyone, nothing), expected)
            assert store._bytes <= budget
            state = {"client_state": store.state()}
            noted.append((number, checkpoints.encode(state, folder) if at_once else state, expected))
        (folder / "checkpoints").mkdir(exist_ok=True)
        for number, state, then in noted:
            path = folder / f"checkpoints/{number}.safetensors"
            path.write_bytes(state if isinstance(state, bytes) else checkpoints.encode(state, folder))
            again = ClientState(budget)
            again.restore(checkpoints.read(path)["client_state"])
            assert torch.equal(again.recall("x", everyone, nothing), then)


def shard_bytes(folder):
    return {file.name: file.stat().st_size for file in (folder / checkpoints.SHARDS).iterdir()}


def test_a_checkpoint_writes_what_changed_and_the_folder_does_not_grow(tmp_path):
    config = ["algo=scaffold", "data.val_fraction=0", "partition=iid", "partition.clients=100", "checkpoint.every=1"]
    run(*config, "rounds=60", "eval.every=60", folder=tmp_path, quiet=True)
    before = shard_bytes(tmp_path)
    one = 4810 * 4
    run(f"resume={tmp_path}", "rounds=61", quiet=True)
    written = sum(size for name, size in shard_bytes(tmp_path).items() if name not in before)
    assert 10 * one < written < 30 * one
    assert 95 * one < sum(before.values()) < 230 * one
    assert (tmp_path / checkpoints.LATEST).stat().st_size < 4 * one


@pytest.mark.parametrize("name", ["algo=scaffold", "algo=apfl", "compression=top_k"])
def test_spilling_changes_no_bit_also_through_a_resume_in_another_folder(name, tmp_path):
    whole = run(name, "local.steps=2", "rounds=5", folder=tmp_path / "whole", quiet=True).folder
    run(name, "local.steps=2", "rounds=3", "client_state.memory_mb=0.1", folder=tmp_path / "parts", quiet=True)
    moved = (tmp_path / "parts").rename(tmp_path / "moved")
    run(f"resume={moved}", "rounds=5", "client_state.memory_mb=0", quiet=True)
    assert metrics_of(moved) == metrics_of(whole)


def test_a_damaged_shard_leads_back_to_the_checkpoint_before(tmp_path, capsys):
    whole = run("algo=ditto", "rounds=4", "checkpoint.every=2", folder=tmp_path / "whole", quiet=True).folder
    folder = shutil.copytree(whole, tmp_path / "damaged")
    latest, previous = (
        set(checkpoints.read(folder / name)["trainer"]["client_state"]["shards"])
        for name in (checkpoints.LATEST, checkpoints.PREVIOUS)
    )
    shard = max(latest - previous, key=lambda path: path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    run(f"resume={folder}", quiet=True)
    assert "the one before, of round 2" in capsys.readouterr().out
    assert metrics_of(folder) == metrics_of(whole)


def test_the_best_checkpoint_has_the_client_state_of_its_round(tmp_path):
    config = ["algo=local", "select.metric=val/personal/loss", "select.mode=max", "client_state.memory_mb=0.1"]
    long = run(*config, "rounds=8", folder=tmp_path / "long", quiet=True)
    short = run(*config, f"rounds={long.result['best']['round']}", folder=tmp_path / "short", quiet=True)
    for client in range(4):
        best, last = (load_model(long.folder, best=best, client=client).state_dict() for best in (True, False))
        torch.testing.assert_close(best, load_model(short.folder, client=client).state_dict(), rtol=0, atol=0)
        assert not torch.equal(best["output.bias"], last["output.bias"])


def test_a_run_of_format_1_predicts_with_a_personal_model_without_its_data():
    stored = ROOT / "tests/fixtures/format_1/table"
    own, common = (predict_file(stored, stored / "data.csv", client=client)["p(yes)"] for client in ("a", None))
    saved = checkpoints.read(stored / checkpoints.LATEST)["trainer"]["client_memory"]["weights"]
    found = torch.nn.utils.parameters_to_vector(load_model(stored, client="a").parameters())
    assert torch.equal(found, saved["values"][saved["clients"].index(0)])
    assert not own.equals(common)


def test_a_recall_reads_each_shard_once(monkeypatch):
    store = ClientState()
    ids = np.arange(300)
    reads = []
    values = torch.rand(300, 5)
    store.store("x", ids, values)
    store.budget = 0
    store.store("y", ids[:1], values[:1])
    store.commit()

    def counting(path):
        reads.append(path)
        return checkpoints.read(path)

    monkeypatch.setattr(client_state, "read_shard", counting)
    assert torch.equal(store.recall("x", ids, torch.zeros(5)), values)
    assert len(reads) == 1
