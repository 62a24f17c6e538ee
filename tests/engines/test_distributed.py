"""Two processes on loopback. One start of them runs all the configs, since starting is what takes time."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from fl_experiments import run
from fl_experiments.app import terminal
from fl_experiments.core.envelope import Envelope
from fl_experiments.core.transfer import packed
from fl_experiments.engines.division import by_work
from tests.engines import on_two_ranks
from tests.helpers import EXACT, ROOT, command, forked, metrics_of, result_of

OWN = "tests.engines.on_two_ranks"
CONFIGS = {
    "fedavg": "model.norm=batch clients_per_round=5 replay.fraction=0.1 stragglers.fraction=0.4 engine.block=2",
    "one_client": f"algo._target_={OWN}.SendingItsLoss clients_per_round=1 engine=loop eval.finetune_steps=1",
    "scaffold": "algo=scaffold compression=top_k client_state.memory_mb=0.1",
    "late": "algo=dga algo.late_probability=0.5",
    "slots": "algo=ifca algo.clusters=3 clients_per_round=4",
    "memory": f"algo._target_={OWN}.ShortOfMemoryOnRank1 engine.block=8 local.steps=1",
    "robust": "aggregator=median clients_per_round=3 engine.block=1 sampler=power_of_choice",
    "colluding": "faults.fraction=0.3 faults.kind=ipm compression=top_k engine.block=2 shift=rotation",
    "audit": "audit=membership audit.pairs=40 algo=ditto clients_per_round=5 local.steps=1",
    "foolsgold": "aggregator=foolsgold audit=membership audit.pairs=40 clients_per_round=5 local.steps=1",
    "private": "privacy=central privacy.noise=0.1 privacy.clip=0.5",
    "dp_sgd": "privacy=example algo=ditto clients_per_round=3 local.steps=2",
    "dp_sgd_centralized": "privacy=example algo=centralized local.steps=4 local.batch_size=2",
    "deadline": "system=lognormal system.deadline=1 system.dropout=0.2 clients_per_round=5",
    "over_selected": "system=lognormal system.over_selection=0.5 clients_per_round=4",
    "buffered": "algo=fedbuff algo.buffer=5 clients_per_round=4 system=lognormal compression=top_k",
    "fltrust": "algo=fltrust clients_per_round=5",
    "fedamp": "algo=fedamp clients_per_round=5 privacy=example",
    "feddf": "algo=feddf algo.steps=2 clients_per_round=5 +model@client_models.small=linear",
    "heterofl": "algo=heterofl algo.widths=[1,0.5] clients_per_round=5 system=lognormal model.norm=batch",
    "gossip": "algo=gossip compression=quantize",
    "diloco": "algo=diloco clients_per_round=15 privacy=local privacy.noise=0.01",
    "centralized": "algo=centralized optimizer.momentum=0.9 local.batch_size=199 loss.weight=[1,2,3,4,5,6,7,8,9,10]",
    "answers": "algo=ditto data=text data.path={pairs} data.prompt=prompt data.response=response data.client=site "
    "data.tokenizer=words model.hidden=[8] optimizer.lr=1 eval.generate=true eval.max_new_tokens=4",
    "streaming": "algo=centralized {sensors} bptt.mode=streaming bptt.length=4 local.batch_size=3 "
    "local.micro_batch_size=1",
}
SMALL = "model.hidden=[8] local.batch_size=50"
"""Each config may override these. Most clients still take several steps."""
RESUMED_ON_TWO = ("scaffold", "late", "buffered")
WIDE = "device=cpu model.hidden=[1000] rounds=1 local.steps=1 data.val_fraction=0 data.test_fraction=0"
WIDE_BYTES = 4 * (64 * 1000 + 1000 + 1000 * 10 + 10)


def loopback():
    """The environment in which two ranks find each other on a free port of this machine."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    interface = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": interface}


def torchrun(*arguments):
    world = loopback()
    flags = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={world['MASTER_PORT']}"
    return {
        "args": command(*flags, *arguments, module="torch.distributed.run"),
        "env": os.environ | {"GLOO_SOCKET_IFNAME": world["GLOO_SOCKET_IFNAME"]},
    }


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, sensors):
    """The folder of all runs, their configs, and by command what each rank saw."""
    folder = tmp_path_factory.mktemp("two_ranks")
    pairs = folder / "pairs.csv"
    pairs.write_text(
        "prompt,response,site\n" + "".join(f"q{n} {n % 2},{'a b'[n % 2 * 2 :]},{n % 3}\n" for n in range(60))
    )
    configs = {name: f"{EXACT} {SMALL} {each.format(sensors=sensors, pairs=pairs)}" for name, each in CONFIGS.items()}
    for name, config in configs.items():  # first, so that the ranks inherit the libraries that these runs import
        run(*config.split(), "rounds=3", folder=folder / f"{name}-alone", quiet=True)
    started = {name: f"{config} rounds={1 if name in RESUMED_ON_TWO else 2}" for name, config in configs.items()}
    started |= {f"cohort_{size}": f"{WIDE} clients_per_round={size}" for size in (2, 16)}
    started["fails"] = f"device=cpu {SMALL} algo._target_={OWN}.FailsOnRank1 checkpoint.every=1"
    started["unseeded"] = "device=cpu privacy=local privacy.seeded=false clients_per_round=3 rounds=1"
    commands = {name: f"{line} hydra.run.dir={folder / name}" for name, line in started.items()}
    commands |= {f"resume {name}": f"resume={folder / name} rounds=2" for name in RESUMED_ON_TWO}
    shutil.copytree(ROOT / "tests/fixtures/format_1/private_scaffold", folder / "format_1")
    commands["format_1"] = f"resume={folder / 'format_1'} rounds=5 device=cpu"
    world = loopback()
    homes = [tmp_path_factory.mktemp(f"rank_{rank}") for rank in (0, 1)]
    with (
        forked(on_two_ranks.main, world | {"RANK": "0"}, [*commands.values()], cwd=homes[0]) as first,
        forked(on_two_ranks.main, world | {"RANK": "1"}, [*commands.values()], cwd=homes[1]) as second,
    ):
        first.join(600)
        second.join(60)
    assert first.exitcode == second.exitcode == 0, [(home / "output").read_text() for home in homes]
    seen = [json.loads((home / "seen.json").read_text()) for home in homes]
    return folder, configs, dict(zip(commands, zip(*seen, strict=True), strict=True))


def test_two_ranks(two_ranks):
    """One test, so that a parallel run of the suite starts the ranks only once."""
    folder, configs, seen = two_ranks
    for name, (first, second) in seen.items():
        if name != "fails":  # so no tensor was pickled, and a resumed run did not ask for the machine's GPU
            assert first["outcome"] == second["outcome"] == "finished", name
    assert (folder / "centralized" / "summaries_1.npz").exists()
    for name, config in configs.items():
        assert_equals_one_process(folder / name, config)
    assert_an_error_on_rank_1_is_recorded(folder / "fails", *seen["fails"])
    if sys.platform == "linux":  # a rank sends one sum, whatever the cohort
        for size in (2, 16):
            assert WIDE_BYTES <= seen[f"cohort_{size}"][1]["bytes"] < 1.1 * WIDE_BYTES


def assert_equals_one_process(folder, config):
    """After one more round on one process, the ranks' run equals one that had a single process throughout."""
    run(f"resume={folder}", "rounds=3", f"trust=[{OWN}.SendingItsLoss,{OWN}.ShortOfMemoryOnRank1]", quiet=True)
    alone = folder.with_name(f"{folder.name}-alone")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (folder, alone)), rtol=0, atol=1e-10)
    for ours, expected in zip(metrics_of(folder), metrics_of(alone), strict=True):
        assert ours == pytest.approx(expected), config


def assert_an_error_on_rank_1_is_recorded(folder, first, second):
    assert second["outcome"] == "ValueError: a fault of this rank alone"
    assert first["outcome"].startswith("RankError: On rank 1: ValueError: a fault of this rank alone")
    assert result_of(folder)["error"].startswith("On rank 1: ValueError: a fault")
    assert 'raise ValueError("a fault of this rank alone")' in (folder / "run.log").read_text()


def test_a_refusal_is_shown_on_any_rank(cli, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(terminal, "SECONDS_FOR_RANK_0", 0)
    code, _, error = cli("rounds=-1")
    assert code == 2 and error.startswith("Error: On rank 1: ") and "rounds" in error


def test_a_view_travels_without_its_storage():
    rows = torch.arange(100_000.0).view(1000, 100)
    value = {
        "rows": [rows[3], rows[:2, 7]],
        "flags": torch.tensor([True]),
        "none": torch.zeros(0, 2),
        "one": rows[0, 1],
    }
    envelope, tensors = Envelope.around(value)
    vector = packed(tensors, torch.device("cpu"))
    assert len(envelope.pickled) + len(vector) < 1000
    torch.testing.assert_close(envelope.opened(vector, torch.device("cpu")), value)


def test_a_dead_rank_ends_the_run_with_a_message_and_a_sound_checkpoint(tmp_path):
    arguments = torchrun("-m", "fl_experiments", "device=cpu", "rounds=100000", "checkpoint.every=1")
    with subprocess.Popen(**arguments, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as launcher:
        try:
            while not list(tmp_path.glob("outputs/*/checkpoints/best.safetensors")) and launcher.poll() is None:
                time.sleep(0.05)
            ranks = {each.environ().get("RANK"): each for each in psutil.Process(launcher.pid).children()}
            ranks["1"].send_signal(signal.SIGKILL)
            assert b"Error: Lost contact with another rank" in launcher.communicate(timeout=60)[1]
            assert launcher.returncode != 0
        finally:
            launcher.terminate()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert result_of(folder)["status"] == "failed"
    assert run(f"resume={folder}", f"rounds={result_of(folder)['rounds'] + 1}", quiet=True).status == "finished"


def test_clients_are_shared_by_work():
    assert [part.tolist() for part in by_work(np.array([1, 9, 3, 2, 3]), 2)] == [[1], [2, 4, 3, 0]]
