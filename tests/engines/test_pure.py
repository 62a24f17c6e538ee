"""`engine.compile`. Only one test waits for Inductor; the others run the recorded graph as it is."""

import logging
import shutil

import pytest
import torch

from fl_experiments import InputError
from fl_experiments.engines.stacked import pure
from tests.engines.modules import Encoder
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, trained, trainer

DATA = clients_of([9, 14, 1, 6, 5])
SMALL = f"{ALL_TRAIN} local.batch_size=4"


@pytest.fixture
def graphs(monkeypatch):
    made = []
    monkeypatch.setattr(pure, "compile_graph", lambda graph, device: made.append(graph) or graph)
    return made


def both(overrides, model=None):
    compiled, plain = (trained(f"{SMALL} {overrides} engine.compile={on}", 2, model, DATA) for on in (True, False))
    assert_same_model(compiled, plain)
    assert compiled.history == [pytest.approx(each) for each in plain.history]
    return compiled


@pytest.mark.parametrize(
    ("overrides", "model"),
    [
        ("algo=scaffold model.norm=batch model.dropout=0.3 model.hidden=[5] engine.block=3", None),
        (
            "algo=fedprox optimizer=adamw local.clip_norm=0.1 local.keep_optimizer=true loss.weight=[0,1,2]",
            None,
        ),
        ("optimizer.momentum=0.9 gradients.statistics=true", lambda: Encoder(dropout=0.2)),
    ],
)
def test_one_graph_serves_uneven_clients_and_blocks(overrides, model, graphs):
    module = model() if model else None
    assert [*both(overrides, module).paths] == ["the compiled step"]
    assert len(graphs) == 1


def test_the_rate_is_no_constant_of_the_graph(graphs):
    both("model=linear optimizer=adam scheduler=exponential scheduler.gamma=0.1")
    assert len(graphs) == 1


@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a compiler")
def test_inductor_gives_the_plain_steps_numbers(monkeypatch):
    # Otherwise it first compiles and loads a program for each set of vector instructions, in a new Python each.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)
    assert [*both("model=linear").paths] == ["the compiled step"]


def without_a_compiler(graph, device):
    raise RuntimeError("No compiler was found.")


def twice(graph, device):
    return lambda *given: [graph(*given), graph(*given)][0]


@pytest.mark.parametrize(
    ("compiled", "reason"), [(without_a_compiler, "No compiler"), (twice, "differs from the plain")]
)
def test_it_falls_back_with_the_reason(compiled, reason, monkeypatch, caplog):
    monkeypatch.setattr(pure, "compile_graph", compiled)
    (path,) = both("model=linear").paths
    assert path.startswith("the fused SGD step") and reason in path
    assert [each.levelno for each in caplog.records if reason in each.message] == [logging.WARNING]


def test_what_has_no_pure_step_says_so(graphs, verses, caplog):
    (path,) = both("algo=fedsam model=linear").paths
    assert path.startswith("the general step") and "gradient" in path
    trainer(f"{verses} model.hidden=[3] engine.compile=true")
    trainer("optimizer=rmsprop engine.compile=true", data=DATA)
    assert "no fixed shape" in caplog.text and "no effect, because only SGD" in caplog.text and not graphs


@pytest.mark.parametrize("other", ["algo=centralized", "engine.kernels=true"])
def test_what_cannot_be_combined_is_refused(other):
    with pytest.raises(InputError, match=r"engine\.compile"):
        trainer(f"engine.compile=true {other}", data=DATA)


def test_a_diverged_client_reaches_no_other(graphs):
    made = trainer(f"{SMALL} model=linear engine.compile=true", data=DATA)
    made.advance(1)
    for step in made.setup.engine.engine.pure.steps.values():
        for tensor in (*step.state, *step.batch):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    made.advance(2)
    assert_same_model(made, trained(f"{SMALL} model=linear", 2, data=DATA))
