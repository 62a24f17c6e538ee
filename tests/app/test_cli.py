import os
import re
import runpy
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from fl_experiments import InputError, from_tensors, load_metrics, predict, predict_file, preview, run
from fl_experiments.app.cli import main
from fl_experiments.records.claims import new_folder
from tests.helpers import ROOT, forked, metrics_of, real_data, result_of, spawned, wait_until


def test_the_main_job(tmp_path):
    ended = spawned("algo=fedprox", "optimizer=sgd", cwd=tmp_path)
    (folder,) = (tmp_path / "outputs").iterdir()
    assert (ended.returncode, ended.stderr) == (0, "") and re.fullmatch(r"[\w.-]+", folder.name)
    assert f"tensorboard --logdir outputs/{folder.name}" in ended.stdout and not re.search("[\r\x1b]", ended.stdout)
    assert result_of(folder)["metrics"]["test/accuracy"] >= 0.92 and result_of(folder)["engine"] == "stacked"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo=fedprx", "Did you mean 'fedprox'?"),
        ("algo=fedprox algo.muu=1", "Did you mean 'algo.mu'?"),
        ("algo=fedprox +algo.muu=1", "Did you mean 'algo.mu'?"),
        ("++local.epoch=1", "Did you mean 'local.epochs'?"),
        ("+ronds=1", "Did you mean 'rounds'?"),
        ("optimiser=adam", "Did you mean 'optimizer'?"),
        ("lr=0.1", "optimizer.lr"),
        ("algo.mu=1", "It belongs to algo=fedacg or fedasync or fedbuff or fedprox or moon"),
        ("weighting=exampels", "Did you mean 'examples'?"),
        ("scheduler=regime scheduler.regimes=[{strat:1,lr:0.1}]", "Did you mean 'start'?"),
        ("optimizer.lr=-0.1", "optimizer.lr must be at least 0, not -0.1"),
        ("optimizer.lr=nan", "finite"),
        ("rounds=many", "rounds"),
        ("rounds", "KEY=VALUE"),
        ("+optimizer.learning_rate=1", "Did you mean 'optimizer.lr'?"),
        ("model.hidden=128", "square brackets"),
        ("select.target=90", "share from 0 to 1"),
        ("hydra.sweep.dir=out", "Use hydra.run.dir"),
        ("-m seed=0,1 hydra.run.dir=out", "Use hydra.sweep.dir"),
        ("experiment=full_server algo=fedavg algo.beta=1", "belongs to algo=dga"),
        ("~seed", "seed was removed"),
        ("hydra.run.dir=${nothing}", "hydra.run.dir is not valid"),
        ("seed=1,2", "Add -m"),
        ("local.epochs=2 local.steps=3", "only one can count"),
        ("algo=centralized clients_per_round=3", "clients_per_round has no effect"),
        ("algo=centralized privacy=central", "privacy has no effect"),
        (
            "algo=fedbuff +algo@algo.client=fedala system=uniform system.deadline=9",
            "slow clients. Remove system.deadline",
        ),
        ("stragglers.keep=false", "stragglers.fraction is 0"),
        ("data=leaf data.path=missing.json", "missing.json"),
        ("resume=nowhere", "holds no run"),
        ("hydra/launcher=joblb", "Did you mean 'joblib'?"),
        pytest.param(
            "device=cuda", "Use device=cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
        ),
    ],
)
def test_bad_input_gives_one_message_and_leaves_nothing(cli, arguments, message):
    code, _, error = cli(arguments)
    assert code == 2 and message in error and error.count("\n") == 1 and not list(Path().iterdir())


def write(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("algo/mine", "defaults: [fedprox]\nmuu: 1", "Did you mean 'mu'?"),
        ("algo/mine", "_target_: fl_experiments.algorithms.fedprox.FedProx\nmuu: 1", "Did you mean 'mu'?"),
        ("experiment/mine", "# @package _global_\nlocal: {epoch: 2}", "Did you mean 'epochs'?"),
        ("experiment/mine", "rounds: 2", "@package _global_"),
        ("experiment/mine", "defaults: [override /algo: fedprox]", "@package _global_"),
        ("experiment/mine", "# @package _global_\noptimizer: adam", "override /GROUP: adam"),
        ("experiment/mine", "# @package _global_\nmodel:", "model must hold keys"),
        ("experiment/mine", "# @package _global_\nrounds: [", "line 2"),
        ("experiment/mine", "# @package _global_\nrounds: 1\nrounds: 2", "duplicate key rounds"),
        ("model/mine", "_target_: torch.nn.Linear\nin_featurs: 2", "Did you mean 'in_features'?"),
        ("model/mine", "_target_: nowhere.Net", "cannot be loaded"),
        ("model/mlp", "hidden: [3]", "name of a built-in config"),
    ],
)
def test_mistakes_in_a_users_file(cli, file, text, message):
    write(f"own/{file}.yaml", text)
    code, _, error = cli(f"--config-dir own {file.replace('/', '=')}")
    assert code == 2 and message in error and error.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_file_as_windows_saves_it(cli, encoding):
    write(
        "own/experiment/mine.yaml",
        "---\r\n# @package _global_\r\n# café\r\nrounds: 2\r\noptimizer:\r\n  lr: 1e-2\r\n",
        encoding,
    )
    assert cli("--config-dir own experiment=mine hydra.run.dir=run")[0] == 0
    assert [line["train/rate"] for line in metrics_of(Path("run"))] == [0.01, 0.01]


def test_help_and_the_shown_config(cli):
    assert "algo: apfl, ccvr, centralized" in cli("--help")[1]
    assert "mu: 0.5" in cli("algo=fedprox --cfg job algo.mu=0.5")[1]


def test_a_resume_keeps_a_key_of_the_device_that_is_given_before_the_device(cli):
    assert cli("rounds=0 hydra.run.dir=run")[0] == cli("resume=run device.threads=1 device=cpu")[0] == 0
    assert result_of(Path("run"))["settings"]["device.threads"] == 1


def test_a_path_needs_no_quotes(cli):
    assert cli(["rounds=1", "hydra.run.dir=a=b,c (1)"])[0] == 0 and cli(["resume=a=b,c (1)", "rounds=2"])[0] == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_a_checkpoint_and_the_command_to_resume(tmp_path, number):
    with forked(main, ["rounds=100000", "checkpoint.every=100000", "hydra.run.dir=run"], cwd=tmp_path) as process:
        wait_until((tmp_path / "run/checkpoints/latest.safetensors").exists, process)
        os.kill(process.pid, number)
        process.join(60)
    output = (tmp_path / "output").read_text()
    result = result_of(tmp_path / "run")
    assert process.exitcode == 128 + number and "python -m fl_experiments resume=run" in output
    assert result["status"] == "interrupted" and result["rounds"] == len(metrics_of(tmp_path / "run")) > 0
    run(f"resume={tmp_path / 'run'}", f"rounds={result['rounds'] + 1}", quiet=True)
    assert f"after round {result['rounds']}\n" in (tmp_path / "run/run.log").read_text()


KILLS = runpy.run_path(ROOT / "benchmarks/kill_and_resume.py")


@pytest.mark.parametrize(("number", "name"), [*enumerate(KILLS["CONFIGS"])])
def test_a_killed_run_resumes_exactly(tmp_path, number, name):
    arguments = [*KILLS["CONFIGS"][name].split(), "rounds=12", "checkpoint.every=2", "device.threads=1"]
    arguments += ["partition.clients=8", "clients_per_round=3", "local.steps=2"]
    unbroken = run(*arguments, folder=tmp_path / "unbroken", quiet=True).folder
    killed = tmp_path / "killed"
    lines = killed / "metrics.jsonl"
    with forked(run_without_ending, [*arguments, "hydra.run.dir=killed"], cwd=tmp_path) as process:
        wait_until(lambda: lines.exists() and lines.read_bytes().count(b"\n") >= 2 * number, process)
    assert process.exitcode == -signal.SIGKILL
    run(f"resume={killed}", quiet=True)
    assert KILLS["faults"](killed, unbroken, 12) == []


def run_without_ending(arguments):
    run(*arguments, callbacks=[lambda round: round.number == 12 and signal.pause()])


def test_runs_started_at_once_get_a_folder_each(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        folders = set(threads.map(new_folder, [tmp_path / "o/same"] * 32))
    assert len(folders) == len(list((tmp_path / "o").iterdir())) == 32


def test_the_heart_table_trains_and_reports_each_hospital(cli):
    path = real_data("heart.csv")
    code, output, _ = cli(f"data=table data.path={path} data.label=num data.client=hospital rounds=2")
    assert code == 0
    for name in ("cleveland", "hungarian", "switzerland", "va"):
        assert re.search(rf"{name} +val/accuracy", output)


def test_preview_and_predict_on_a_table(cli):
    rows = [
        f"{'ab'[n % 2]},{n},{'red' if n % 3 else 'blue'},{'high' if n >= 50 else 'low'},{3 * n + 100}"
        for n in range(100)
    ]
    write("t.csv", "\n".join(["site,size,colour,level,price", *rows]))
    write("new.csv", "Colour;Size\nred;2,5\nblue;97,5\n")
    table = "data=table data.path=t.csv data.client=site data.columns=[size,colour] rounds=20 eval.every=20"
    assert "may number the rows" in cli(f"{table} data.label=level")[2]
    table += " data.numeric=[size]"
    code, output, _ = cli(f"{table} data.label=level hydra.run.dir=look", main=preview.main)
    clients = pd.read_csv("look/clients.csv", index_col="client")
    assert code == 0 and "class high" in output and Path("look/partition.png").read_bytes().startswith(b"\x89PNG")
    assert clients["train"].tolist() == (clients["class high"] + clients["class low"]).tolist() == [36, 36]

    assert cli(f"{table} data.label=level hydra.run.dir=classes")[0] == 0
    assert cli(f"{table} data.label=price data.task=regression model=linear hydra.run.dir=prices")[0] == 0
    assert cli("classes new.csv --output out.csv", main=predict.main)[0] == 0
    assert pd.read_csv("out.csv")["prediction"].tolist() == ["low", "high"]
    assert predict_file("prices", "new.csv")["price"].tolist() == pytest.approx([107.5, 392.5], abs=0.5)
    assert "exists already" in cli("classes new.csv --output out.csv", main=predict.main)[2]


@pytest.mark.parametrize("bptt", ["", "bptt.mode=streaming bptt.length=3"])
def test_predictions_for_sequences_have_a_row_for_each_step(sensors, tmp_path, bptt):
    file = sensors.split()[1].removeprefix("data.path=")
    run(*f"{sensors} {bptt} rounds=40 eval.every=40 optimizer.lr=1".split(), folder=tmp_path, quiet=True)
    assert (predict_file(tmp_path, file)["prediction"] == pd.read_csv(file)["state"]).mean() > 0.75


def test_python_runs_take_a_module_and_tensors(tmp_path):
    x = torch.randn(300, 5, generator=torch.Generator().manual_seed(0))
    model = nn.Linear(5, 2)
    data = from_tensors(x, (x[:, 0] > 0).long(), client=torch.arange(300) % 6)
    before = model.weight.clone()
    ended = run("algo=scaffold", "rounds=10", model=model, data=data, folder=tmp_path, quiet=True)
    assert torch.equal(model.weight, before) and (ended.model(x).argmax(1) == (x[:, 0] > 0)).float().mean() > 0.9
    with pytest.raises(InputError, match="pass model= again"):
        run(f"resume={tmp_path}")
    run(f"resume={tmp_path}", "rounds=12", model=model, data=data, quiet=True)
    assert load_metrics(tmp_path)["round"].tolist() == list(range(1, 13))
    with pytest.raises(InputError, match="model= is given"):
        run("model.hidden=[3]", model=model)


def test_a_root_config_must_extend_the_built_in_one(cli):
    write("own/flat.yaml", "rounds: 2")
    assert "defaults: [config, _self_]" in cli("--config-dir own --config-name flat")[2]
    write("own/flat.yaml", "defaults: [config, _self_]\nrounds: 2")
    assert cli("--config-dir own --config-name flat hydra.run.dir=run")[0] == 0 and len(metrics_of(Path("run"))) == 2
