"""A frozen front is computed once for each row, and changes no number."""

import pytest
import torch
from torch import nn

from fl_experiments.engines.stacked import front
from tests.helpers import assert_same_model, clients_of, trained, trainer

IMAGES = clients_of([43, 16, 29], (2, 8, 8), mirror=True)
FROZEN = "model=lenet model.norm=batch params.freeze=[conv*] data.val_fraction=0.2"


@pytest.mark.parametrize(
    ("overrides", "is_kept"),
    [
        ("optimizer.momentum=0.5", True),
        ("algo=ditto local.clip_norm=0.1", True),
        ("algo=fedbn", True),
        ("algo=moon", False),
        ("augment.pad=1", False),
    ],
)
def test_the_numbers_are_the_loops(overrides, is_kept):
    loop, stacked = (trained(f"{FROZEN} {overrides} engine={each}", data=IMAGES) for each in ("loop", "auto"))
    assert_same_model(loop, stacked)
    assert stacked.evaluate(2).metrics == pytest.approx(loop.evaluate(2).metrics)
    assert any("frozen front" in path for path in stacked.paths) == is_kept


class Reshaping(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way = way
        self.front = nn.Conv2d(1 if way == "frames" else 2, 3, 3)
        self.head = nn.LazyLinear(3)
        self(torch.zeros(2, 2, 8, 8))

    def forward(self, x):
        if self.way == "frames":
            return self.head(self.front(x.view(-1, 1, 8, 8)).relu().view(-1, 216))
        return self.head(nn.functional.adaptive_avg_pool2d(self.front(x), 1).squeeze().relu())


@pytest.mark.parametrize("way", ["frames", "squeezed"])
def test_a_front_whose_first_axis_is_not_always_the_rows(way):
    module = Reshaping(way)
    data = clients_of([20, 10], (2, 8, 8))
    settings = "params.freeze=[front.*] data.val_fraction=0 data.test_fraction=0"
    assert_same_model(*(trained(f"{settings} engine={each}", 1, module, data) for each in ("loop", "stacked")))


def test_later_rounds_do_not_run_the_front(monkeypatch):
    made = trained(f"{FROZEN} device.dtype=float32", 1, data=IMAGES)
    made.evaluate(1)
    monkeypatch.setattr(torch.nn.functional, "conv2d", None)
    made.advance(2)
    assert made.evaluate(2).metrics["val/loss" if made.has_global_model else "val/personal/loss"] > 0


def test_a_rows_value_does_not_depend_on_when_it_is_met():
    settings = f"{FROZEN} device.dtype=float32 clients_per_round=2"
    whole = trained(settings, 1, data=IMAGES)
    resumed = trainer(settings, data=IMAGES)
    resumed.model = whole.model
    whole.advance(2)
    resumed.advance(2)
    assert_same_model(whole, resumed, 0)


def test_the_front_ends_before_dropout_and_a_table_too_large_is_not_kept(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(0.5), nn.Linear(6, 6), nn.Linear(6, 3))
    settings = "params.freeze=[0.*,3.*]"
    data = clients_of([9, 12])
    kept = trained(settings, 2, model, data)
    engine = kept.setup.engine.engine
    assert [len(each.program.ops) for each in (engine.training_front, engine.scoring_front)] == [2, 4]
    monkeypatch.setattr(front, "MOST_BYTES", 100)
    computed = trained(settings, 2, model, data)
    assert_same_model(kept, computed)
    assert [*computed.paths] == ["the fused SGD step"]
