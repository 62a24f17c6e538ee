import dataclasses
import inspect
import re
import subprocess
import sys
from functools import cache

import pytest
from hydra.utils import get_object

from fl_experiments import Partition
from fl_experiments.algorithms import Asynchronous
from fl_experiments.app.config import schemas
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.config.schemas.declarations import DeclarationError, declare
from fl_experiments.app.config.schemas.reader import read_options, read_root
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run.build_data import SPLIT_KEYS
from fl_experiments.app.sweep.grid import sweep_jobs
from fl_experiments.optim.optimizers import NO_RATE
from fl_experiments.parts.timing.system import System
from fl_experiments.records.report.roles import KeyRole
from tests.helpers import COMPOSER, job

SUPPLIED = {
    *("spec", "setup", "context", "rows", "reducer", "sample", "criterion", "model", "params", "parameters"),
    *("population", "size", "round", "rng", "survey", "workload", "nodes", "names", "seed"),
}
"""The arguments that a run passes to an option's code, so that they need no key."""


@cache
def section_of(group, option):
    """The resolved keys of a built-in option."""
    return COMPOSER.job(COMPOSER.compose(parse([f"{group}={option}"]))).config[group]


@pytest.mark.parametrize(("group", "option"), schemas.OPTIONS)
def test_an_options_keys_are_the_arguments_of_its_code(group, option):
    node = section_of(group, option)
    assert node.keys() == {"_target_", *schemas.OPTIONS[group, option].keys}
    keys = node.keys() - {"_target_", *SPLIT_KEYS}
    parameters = inspect.signature(get_object(schemas.IMPORT_PATHS[node["_target_"]])).parameters
    named = {name: each for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD}
    assert keys <= named.keys() or len(named) < len(parameters)
    assert {name for name, each in named.items() if each.default is each.empty} <= keys | SUPPLIED


def may_have_a_default(code):
    """The keys that need a default in this class or function too."""
    # A user's subclass of a public class may leave the base's keys out of its file, as the docs show.
    classes = [base for base in (Partition, Asynchronous, System) if base in getattr(code, "__mro__", ())]
    # A source takes shared keys in groups, and refuses one that has no effect if it differs from the group's default.
    if inspect.isfunction(code):
        arguments = inspect.signature(inspect.unwrap(code)).parameters.values()
        classes += [each.annotation for each in arguments if dataclasses.is_dataclass(each.annotation)]
    return {field.name for each in classes for field in dataclasses.fields(each)}


WITH_DEFAULTS = ("fl_experiments.engines.",)
"""Engines and devices are also made without a config, to load a model."""


@pytest.mark.parametrize("target", [target for target in schemas.BY_TARGET if target.startswith("fl_experiments/")])
def test_a_default_stands_only_in_the_yaml_file_or_else_is_the_same(target):
    option = schemas.BY_TARGET[target]
    code = get_object(option.code)
    parameters = inspect.signature(code).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    twice = {name: defaults[name] for name in defaults.keys() & option.keys}
    if twice.get("lr") == NO_RATE:
        del twice["lr"]
    assert twice.keys() <= may_have_a_default(code) or option.code.startswith(WITH_DEFAULTS)
    node = section_of(option.group, option.name)
    assert twice == {name: node[name] for name in twice}


def test_a_users_file_that_names_built_in_code_gets_its_defaults(tmp_path):
    files = {
        "algo": "_target_: fl_experiments/algo/fedbuff\nclient: {_target_: fl_experiments/algo/fedsam}",
        "model": "_target_: fl_experiments.models.pretrained.Classifier\nname: a/model\nlora: {rank: 2}",
        "optimizer": "_target_: torch.optim.RMSprop\nlr: 0.5",
    }
    for group, text in files.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(text)
    composer = Composer(tmp_path)
    config = composer.job(composer.compose(parse([f"{group}=mine" for group in files]))).config
    usual = job("algo=fedbuff +algo@algo.client=fedsam model=hf_classifier model.name=a/model model.lora.rank=2").config
    assert (config["algo"], config["model"]) == (usual["algo"], usual["model"])
    assert config["optimizer"] == {"_target_": "torch.optim.RMSprop", "lr": 0.5}
    stored = upgrade({"config": config | {"algo": {"_target_": "fl_experiments/algo/fedper"}}})
    assert stored["config"]["algo"] == job("algo=fedper").config["algo"]


def test_every_declaration_in_conf_is_read():
    for file in schemas.BUILT_IN.glob("*/**/*.yaml"):
        text = file.read_text()
        if file.stem.startswith("_"):
            assert any(file.stem in other.read_text() for other in file.parent.iterdir()), f"No file uses {file}"
        elif (file.parent.name, file.stem) not in schemas.OPTIONS:
            assert not re.search(r"# *\[|_schema|# *code *:", text), f"{file} lacks the line '# code: IMPORT_PATH'"


@pytest.mark.parametrize(
    ("default", "comment", "type", "is_list", "takes_null"),
    [
        (1, "", "int", False, False),
        (1.0, "[at least 0] a range [or not]", "float", False, False),
        (256, "[float]", "float", False, False),
        (True, "a description", "bool", False, False),
        (10, "[int or null]", "int", False, True),
        (None, "[max | min]", "str", False, True),
        ([0.9, 0.99], "", "float", True, False),
        (None, "[list of int; at least 1]", "int", True, True),
    ],
)
def test_the_type_follows_from_the_default_unless_it_is_declared(default, comment, type, is_list, takes_null):
    declared = declare(default, comment)
    assert (declared.type, declared.is_list, declared.takes_null) == (type, is_list, takes_null)


@pytest.mark.parametrize(
    ("words", "inside", "outside"),
    [
        ("at least 1e-06", [1e-6, 5], [0]),
        ("above 0 and at most 1", [0.1, 1], [0, 1.1]),
        ("at least 0 and below 0.5", [0], [-0.1, 0.5]),
        ("from -360 to 360", [-360, 360], [-361, 361]),
        ("1 or 3", [1, 3], [2]),
        ("at most the limit on classes", [100_000], [100_001]),
    ],
)
def test_a_range_means_what_it_says(words, inside, outside):
    holds = declare(1.0, f"[{words}]").range.holds
    assert all(map(holds, inside)) and not any(map(holds, outside))


HEADER = "# code: fl_experiments.new.New\ndefaults: [new_schema]\n"


def options_in(folder, **files):
    (folder / "algo").mkdir()
    for name, text in files.items():
        (folder / f"algo/{name}.yaml").write_text(text)
    return list(read_options(folder))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "mu: 0.1  # [at lest 0] pull", "line 3, mu: 'at lest 0' is no type"),
        (HEADER + "mu: 0.1  # [float, at least 0]", "is no type"),
        (HEADER + "mu: 0.1  # [at most 0,5]", "is no type"),
        (HEADER + "mu: 1  # [at most the limit on cats]", "is no type"),
        (HEADER + "mu: 0.1  # [at least 0 pull", "not closed"),
        (HEADER + "mu: 0.1  # [above 0; below 1]", "both declare the range"),
        (HEADER + "mu: null  # [at least 0]", "does not show the type"),
        (HEADER + "mu: []", "does not show the type"),
        (HEADER + "mu: [1, 0.5]", "does not show the type"),
        (HEADER + "mu: 1e-5", "as text"),
        (HEADER + "mu: fast  # [at least 0]", "is for numbers"),
        (HEADER + "mu: 1  # [1 | 2]", "are for words"),
        (HEADER + "mu: []  # [list of _absent]", "refers to _absent"),
        (HEADER + "mu: [", "not valid YAML"),
        (HEADER.replace("new_schema", "new_schema, _shared") + "mu: 0.2", "so does a file that it extends"),
        (HEADER.replace("new_schema", "old_schema"), "must begin with new_schema"),
        (HEADER.replace(".new.", "/new.py "), "import path"),
    ],
)
def test_a_malformed_declaration_is_refused_with_its_file(tmp_path, text, message):
    with pytest.raises(DeclarationError, match=rf"new\.yaml.*{message}"):
        options_in(tmp_path, new=text, _shared="mu: 0.1")


def test_the_options_of_a_group_cannot_give_a_key_two_roles(tmp_path):
    old = HEADER.replace("new", "old")
    options = options_in(tmp_path, new=HEADER + "mu: 1  # [method]", old=old + "mu: 1  # [tuned]")
    assert schemas.option_roles(options[:1]) == {("algo", "mu"): KeyRole.METHOD}
    with pytest.raises(DeclarationError, match="mu as tuned"):
        schemas.option_roles(options)


def test_a_group_is_declared_by_its_line_in_the_defaults(tmp_path):
    (tmp_path / "config.yaml").write_text("defaults:\n  - _self_\n  - topology: ring  # [method; keys tuned]\nseed: 0")
    root = read_root(tmp_path)
    assert list(root) == ["topology", "seed"]
    assert (root["topology"].role, root["topology"].role_of_keys) == (KeyRole.METHOD, KeyRole.TUNED)


@pytest.mark.parametrize("name", COMPOSER.options("experiment"))
def test_every_experiment_composes(name):
    params = COMPOSER.base(parse([f"experiment={name}"])).hydra.sweeper.params or {}
    fewer = {key: value.split(",")[0] if key in ("seed", "optimizer.lr") else value for key, value in params.items()}
    if name == "leave_one_domain_out":  # `each` reads the data
        fewer["data.holdout_clients"] = "[a],[b]"
    jobs = sweep_jobs(COMPOSER, parse([f"experiment={name}", *(f"{key}={value}" for key, value in fewer.items())]))
    assert (len(jobs) > 1) == bool(params) and next(iter(jobs.values())).config != job("").config


def test_a_config_is_checked_without_torch():
    script = (
        "import sys; from fl_experiments.app.cli import main; main(['rounds=-1']); sys.exit('torch' in sys.modules)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0 and "rounds must be" in ended.stderr
