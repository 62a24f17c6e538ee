"""Overrides compose as in Hydra, and each key under `hydra` is honoured or refused."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from fl_experiments import InputError, load_results, run
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.config.files import BUILT_IN
from fl_experiments.app.config.loader import Loader
from fl_experiments.app.planning import plan_sweep
from tests.helpers import COMPOSER, job, result_of

VALUES = {
    "optimizer.lr": ["0.5", "0.2", "1e-3", "null", "${optimizer.weight_decay}"],
    "seed": ["1", "2", "${rounds}"],
    "algo.mu": ["1", "0.25"],
    "model.hidden": ["[3]", "[4,5]"],
    "model.hidden.0": ["7"],
    "local": ["{steps:2}", "{batch_size:5,epochs:2}"],
    "local.steps": ["3", "null"],
    "optimizer": ["{lr:0.3}"],
    "weighting": ["uniform", "'examples'"],
    "hydra.job.name": ["mine"],
    "hydra.job.config.override_dirname.kv_sep": ["-"],
    "hydra.job.config.override_dirname.exclude_keys": ["[seed]"],
}
OPTIONS = ["algo=fedprox", "algo=moon", "optimizer=adam", "optimizer@replay.optimizer=adam", "experiment=sweep_mu"]
OURS = ("config_sources", "subdir")
SETS = st.sampled_from([f"{key}={value}" for key, values in VALUES.items() for value in values])
LINES = st.one_of(
    SETS,
    SETS.map("++{}".format),
    st.sampled_from(OPTIONS),
    st.sampled_from(["+local.steps=4", "+optimizer.lr=1", "+local={steps:5}", "~optimizer.lr", "~seed=1", "~model"]),
)


def composed_by_hydra(lines):
    """Hydra's own config. It is spared only its deep copy of all registered schemas, which it never changes."""
    with (
        mock.patch.object(ConfigStore, "__deepcopy__", lambda self, memo: self, create=True),
        hydra.initialize_config_dir(str(BUILT_IN), version_base="1.3"),
    ):
        return hydra.compose("config", lines, return_hydra_config=True)


@settings(max_examples=8)
@given(st.lists(LINES, min_size=2, max_size=6))
@example(["optimizer.lr=0.5", "++optimizer.lr=0.2"])
@example(["++optimizer.lr=0.2", "optimizer.lr=0.5", "optimizer=adam"])
@example(["local.steps=3", "+local.steps=4"])
@example(["+local.steps=4", "local.steps=3"])
@example(["seed=1", "~seed=1", "++seed=2"])
@example(["~seed", "seed=2"])
@example(["algo=fedlabels", "data=table", "scheduler=regime", "hydra/launcher=submitit_slurm", "+model.hidden={a:1}"])
@example(["experiment=fedprox_synthetic", "optimizer=adamw", "optimizer@replay.optimizer=adamw", "privacy=central"])
def test_overrides_compose_as_in_hydra(lines):
    def declared(node):
        """The type and the flags of each node, which decide what later overrides may do."""
        content = vars(node).get("_content")
        if isinstance(content, list):
            content = dict(enumerate(content))
        items = content.items() if isinstance(content, dict) else ()
        metadata = vars(node._metadata) | {"resolver_cache": None, "node": type(node)}
        return metadata, {key: (declared(item), item._parent is node) for key, item in items if key not in OURS}

    def comparable(config):
        plain = OmegaConf.to_container(config)
        del plain["hydra"]["runtime"]["config_sources"], plain["hydra"]["sweep"]["subdir"]  # ours are documented
        return plain, declared(config)

    COMPOSER.compose([])  # registers the schemas
    try:
        theirs = composed_by_hydra(lines)
    except HydraException:
        with pytest.raises(InputError):
            COMPOSER.compose(parse(lines))
    else:
        assert comparable(COMPOSER.compose(parse(lines))) == comparable(theirs)
        # A named root config is merged anew, and by now from the cached sections.
        assert comparable(Composer(config_name="config").compose(parse(lines))) == comparable(theirs)


def test_the_last_override_trains_and_is_shown(cli):
    lines = "optimizer.lr=0.5 ++optimizer.lr=0.2"
    assert job(lines).config["optimizer"]["lr"] == yaml.safe_load(cli(lines, "--cfg job")[1])["optimizer"]["lr"] == 0.2


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def planned(line, config_dir=None):
    return plan_sweep(Composer(config_dir), parse(line.split(), sweeping=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m seed=range(0,10000000)", "(seed has 10,000,000 values), and the limit is 100,000"),
        ("-m seed=shuffle(range(0,1000000000000000000000))", "the limit is 100,000"),
        ("-m seed=range(400) optimizer.lr=range(0,1,0.001)", "seed has 400 values, optimizer.lr has 1,000 values"),
        ("-m optimizer.lr=range(0,1,1e-300)", "the limit is 100,000"),
        ("-m optimizer.lr=range(0,inf)", "never ends"),
        ("-m seed=range(0,5,0)", "never ends"),
        ("-m seed=range(5,0)", "has no values"),
        ("-m hydra/sweeper=optuna hydra.sweeper.n_trials=10000000 seed=0,1", "the limit is 100,000"),
        ("-m algo=glob(fedprx*)", "matches no option. Did you mean 'fedprox'?"),
        ("-m seed=glob(*)", "List this key's values"),
        ("algo=glob(*)", "Add -m"),
        ("-m seed=0,1 hydra.sweep.subdir=same", "'seed=0' and 'seed=1' in one folder"),
        ("-m data=table data.label=a,A hydra.sweep.subdir=${data.label}", "in one folder"),
        ("-m data=table data.label=a,a/b hydra.sweep.subdir=${data.label}", "in one folder"),
        ("-m data=table data.label=a/b,a hydra.sweep.subdir=${data.label}", "in one folder"),
        ("-m seed=0,1 hydra.sweep.subdir=a/../../${seed}", "outside the sweep's folder"),
        ("-m seed=0,1 hydra.sweep.subdir=/${seed}", "outside the sweep's folder"),
        ("-m seed=0 hydra.sweep.subdir=.", "the sweep uses itself"),
        (f"-m seed=0,1 hydra.sweep.subdir={'x' * 300}${{seed}}", "255 bytes"),
        ("-m seed=0,1 hydra.sweep.dir=s${seed}", "Move what differs to hydra.sweep.subdir"),
        ("-m experiment=sweep_mu,sweep_regimes", "sets hydra.sweeper"),
        ("-m hydra.job.name=a,b", "cannot be swept"),
        ("-m seed=0,1 hydra.job.num=3", "a sweep numbers its jobs"),
        ("-m seed=0,1 hydra.job.chdir=true", "Add hydra/launcher=basic"),
        ("-m seed=0,1 hydra.mode=RUN", "hydra.mode has no effect"),
        ("-m seed=0,1 +hydra.launcher.n_jobs=2", "takes only at_once"),
        ("-m seed=0,1 hydra.sweeper.max_batch_size=0", "at least 1"),
        ("hydra.sweep.subdir=a", "this is one run"),
        ("hydra={sweep:{subdir:a}}", "hydra.sweep.subdir has no effect"),
        ("hydra.launcher.at_once=2", "Add -m"),
        ("-m seed=0,1 hydra.launcher.processes=0", "at least 1"),
        ("hydra/sweeper=optuna", "Add -m"),
        ("seed=${hydra:job.num}", "Only the jobs of a sweep"),
        ("hydra.output_subdir=../config", "outside the run's folder"),
        ("hydra.output_subdr=a", "Did you mean 'hydra.output_subdir'?"),
        ("+hydra.job.chdri=true", "Did you mean 'hydra.job.chdir'?"),
        ("hydra.runtime.output_dir=a", "Hydra fills it in"),
        ("hydra.job.override_dirname=a", "Hydra fills it in"),
        ("hydra.job.env_copy=[FL_EXPERIMENTS_UNSET]", "not set in the environment"),
        ("hydra.job_logging.disable_existing_loggers=true", "Add hydra/job_logging=default"),
        ("hydra.verbose=3", "hydra.verbose takes"),
        ("~hydra.run", "does not support deletion"),
        ("hydra.launcher=null", "hydra.launcher must hold keys"),
        ("+hydra.callbacks.a._target_=nowhere.A", "nowhere.A cannot be loaded"),
        ("--resolve", "Add --cfg job"),
        ("-m seed=0,1 --cfg job", "Only one job's config"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, arguments, message):
    code, _, error = cli(arguments)
    assert code == 2 and message in error and error.count("\n") == 1 and not list(Path().iterdir())


def test_python_runs_refuse_what_only_the_command_line_does():
    with pytest.raises(InputError, match=r"hydra\.job\.chdir works only on the command line"):
        run("hydra.job.chdir=true")


def test_glob_sweeps_over_the_options(cli):
    write("own/algo/fedprox_mine.yaml", "defaults: [fedprox]\nmu: 1")
    assert list(planned("algo=glob(fedprox*,exclude=none)", "own").jobs) == ["algo-fedprox", "algo-fedprox_mine"]
    jobs = planned("device=glob(*,exclude=[auto,mps])").jobs.values()
    assert [each.choices["device"] for each in jobs] == ["cpu", "cuda"]


@pytest.mark.parametrize("section", ["hydra:", "hydra:\n  run:\n  job:\n  sweeper:\n  callbacks:"])
def test_an_empty_hydra_section_sets_nothing(cli, section):
    write("own/experiment/mine.yaml", f"# @package _global_\nrounds: 2\n{section}\n")
    write("own/root.yaml", f"defaults: [config, _self_]\nrounds: 2\n{section}\n")
    assert len(planned("experiment=mine seed=0,1", "own").jobs) == 2
    assert "rounds: 2" in cli("--config-dir own --config-name root --cfg job")[1]


def test_job_folders_follow_subdir(cli):
    sweep = "-m algo=fedavg,fedprox algo.mu=1 rounds=1 hydra.sweep.dir=s hydra.output_subdir=saved"
    arguments = f"{sweep} hydra.sweep.subdir=${{hydra.job.num}}/${{hydra.job.override_dirname}}"
    assert cli(arguments)[0] == 0 and len(load_results("s")) == 2 and "Skipping 2 jobs" in cli(arguments)[1]
    assert sorted(str(file.parent) for file in Path("s").rglob("config.yaml")) == [
        "s/0/algo=fedavg,rounds=1/saved",
        "s/1/algo.mu=1,algo=fedprox,rounds=1/saved",
    ]


def test_interpolations_of_hydras_values(cli):
    jobs = planned("optimizer.lr=0.1,0.2 seed=${hydra:job.num} data=table data.label=${hydra:runtime.output_dir}")
    assert [each.config["seed"] for each in jobs.jobs.values()] == [0, 1] and jobs.destination.chosen
    assert jobs.jobs["lr-0.2"].config["data"]["label"] == str(jobs.destination.path.absolute() / "lr-0.2")
    assert list(planned("seed=3,4 hydra.sweep.subdir=${hydra.job.num}").jobs) == ["0", "1"]
    assert list(planned("data=table data.path=a.csv,b.csv hydra.sweep.subdir=${hydra:job.override_dirname}").jobs) == [
        "data.path=a.csv,data=table",
        "data.path=b.csv,data=table",
    ]
    assert cli("seed=2 rounds=1 hydra.run.dir=${hydra.job.override_dirname} hydra.output_subdir=null")[0] == 0
    assert not Path("rounds=1,seed=2/.hydra").exists() and cli("resume=rounds=1,seed=2 rounds=2")[0] == 0


def test_a_sweep_composes_once_for_each_choice_of_options(cli, monkeypatch):
    write("own/algo/mine.yaml", "defaults: [fedprox]")
    calls = []
    load = Loader.load_configuration
    monkeypatch.setattr(Loader, "load_configuration", lambda *given: calls.append(given[2]) or load(*given))
    sweep = planned("algo=fedavg,mine ++seed=0,1,2 algo.mu=1,2 hydra.sweeper.max_batch_size=4", "own")
    assert len(sweep.jobs) == 9 and calls == [[], ["algo=fedavg"], ["algo=mine"]]
    assert sweep.root.hydra.launcher.at_once == 4


def test_searchpath_works_beside_config_dir(cli):
    write("own/algo/mine.yaml", "defaults: [fedprox]")
    write("more/site/lab.yaml", "# @package _global_\nrounds: 7")
    (found,) = planned("algo=mine +site=lab hydra.searchpath=[file://more]", "own").jobs.values()
    assert (found.config["rounds"], found.choices["algo"]) == (7, "mine")


def test_a_key_that_one_option_leaves_out_of_a_built_in_experiment_stays_for_the_next():
    composer = Composer(config_name="config")
    assert "buffer" not in composer.compose(parse(["experiment=asynchronous", "algo=fedavg"])).algo
    assert composer.compose(parse(["experiment=asynchronous", "algo=fedbuff"])).algo.buffer == 10  # its default is 5


def test_help_of_ones_own(cli):
    assert cli("--help hydra.help.template=Mine")[1] == "Mine\n" and "Groups" in cli("--help algo=typo")[1]
    assert "--multirun" in cli("--hydra-help")[1]


HOOKS = """import json, os
from hydra.experimental.callback import Callback

class Note(Callback):
    def note(self, *facts):
        with open(os.path.join(os.path.dirname(__file__), "notes"), "a") as file:
            print(json.dumps(facts), file=file)
    def on_run_start(self, **_): self.note("run")
    def on_multirun_start(self, **_): self.note("sweep")
    def on_job_end(self, config, job_return, **_):
        self.note(config.seed, config.hydra.runtime.output_dir, os.getcwd(), job_return.return_value)
"""


@pytest.fixture
def hooked(cli, monkeypatch):
    """The command line with a callback. It gives the output, and what the callback saw."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "hooks", raising=False)
    monkeypatch.setattr(logging, "_handlerList", [])  # Hydra closes all the handlers in it, pytest's too
    write("own/hooks.py", HOOKS)

    def call(arguments):
        code, output, error = cli("--config-dir own +hydra.callbacks.note._target_=hooks.Note rounds=2", arguments)
        assert code == 0, error
        return output, [json.loads(line) for line in Path("own/notes").read_text().splitlines()]

    return call


def score(folder):
    return result_of(folder)["metrics"]["val/accuracy"]


@pytest.mark.parametrize(("logs", "shown"), [("none", 1), ("default", 1), ("disabled", 0)])
def test_a_callback_gets_the_score_and_each_line_is_shown_once(hooked, logs, shown):
    output, notes = hooked(f"seed=3 hydra.run.dir=run hydra/job_logging={logs}")
    folder = Path("run").absolute()
    assert notes == [["run"], [3, str(folder), str(Path.cwd()), score(folder)]]
    assert output.count("Results are in") == shown and (folder / "run.log").read_text().count("Results are in") == 1
    assert (folder / "fl_experiments.log").exists() == (logs == "default")


def test_a_mistake_in_the_logging_is_one_message(hooked, cli):
    code, _, error = cli("hydra/job_logging=default hydra.job_logging.root.level=LOUD")
    assert code == 2 and "Unknown level: 'LOUD'" in error and error.count("\n") == 1


def test_a_launcher_gives_each_job_its_own_folder(hooked):
    output, notes = hooked("-m seed=3,4 hydra/launcher=basic hydra.job.chdir=true hydra.sweep.dir=s")
    folders = {seed: Path(f"s/seed-{seed}").absolute() for seed in (3, 4)}
    assert notes == [["sweep"], *([seed, str(path), str(path), score(path)] for seed, path in folders.items())]
    assert output.count("Results are in") == 1


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("algo=fedpro", ["algo=fedproto", "algo=fedprox"]),
        ("-m algo=fedavg,sca", ["algo=fedavg,scaffold"]),
        ("algo=fedprox algo.m", ["algo.mu="]),
        ("optimize", ["optimizer.", "optimizer="]),
        ("--config-dir own algo=min", ["algo=mine"]),
        ("algo=typo algo.m", []),
        ("seed.x.", []),
    ],
)
def test_completion_offers_options_and_keys(cli, monkeypatch, line, expected):
    write("own/algo/mine.yaml", "defaults: [fedprox]")
    monkeypatch.setenv("COMP_LINE", f"python -m fl_experiments {line}")
    code, output, _ = cli("-sc query=bash")
    assert (code, output.split()) == (0, expected)


@pytest.mark.skipif(os.name == "nt", reason="needs bash")
def test_bash_completes_a_line(cli):
    line = f"{sys.executable} -m fl_experiments algo=scaff"
    script = f"COMP_LINE='{line}'; COMP_POINT={len(line)}; _fl_experiments_completion; echo $COMPREPLY"
    ended = subprocess.run(["bash", "-c", cli("-sc install=bash")[1] + script], capture_output=True, text=True)
    assert ended.stdout == "scaffold\n", ended.stderr
