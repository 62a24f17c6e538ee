import pytest
import torch

from fl_experiments import InputError, run
from fl_experiments.app.config.targets import make
from tests.helpers import ALL_TRAIN, COMPOSER, clients_of, job, metrics_of, trained, trainer


def schedule(overrides, length=6):
    made = make(job(overrides).config["scheduler"], "scheduler")
    made.bind(1.0, length)
    return made


def rates(overrides, ticks=6):
    made = schedule(overrides)
    return [made.rate(tick) for tick in range(1, ticks + 1)]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("multistep scheduler.milestones=[2,5] scheduler.gamma=0.5", [1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        ("warmup_constant scheduler.warmup=4", [0.25, 0.5, 0.75, 1, 1, 1]),
        ("warmup_linear scheduler.warmup=2", [0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2]),
        ("warmup_linear scheduler.warmup=0", [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ("warmup_cosine scheduler.warmup=4", [0.25, 0.5, 0.75, 1, 0.75, 0.25]),
        ("warmup_cosine_restarts scheduler.warmup=1", [1, 0.75, 0.25, 1, 0.75, 0.25]),
        ("warmup_polynomial scheduler.warmup=2 scheduler.lr_end=0", [0.5, 1, 0.64, 0.36, 0.16, 0.04]),
        ("regime scheduler.regimes=[{start:1,lr:3},{start:3,lr:2}]", [3, 3, 2, 2]),
        (
            "ramp_decay scheduler.peak_lr=4 scheduler.floor_lr=1 scheduler.ramp_end=2 scheduler.decay_start=3 "
            "scheduler.decay_end=5",
            [2, 4, 4, 2, 1, 1],
        ),
    ],
)
def test_rates_by_hand(overrides, expected):
    assert rates(f"scheduler={overrides}", len(expected)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "theirs"),
    [
        ("step scheduler.step_size=2", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)),
        ("exponential", lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)),
    ],
)
def test_rates_equal_torchs(overrides, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = theirs(optimizer)
    for ours in rates(f"scheduler={overrides}"):
        assert ours == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("option", COMPOSER.options("scheduler"))
def test_no_round_is_wasted_on_a_rate_of_zero(option):
    assert min(rates(f"scheduler={option}")) > 0


def test_the_clock_is_the_global_round():
    history = trained("scheduler=exponential scheduler.gamma=0.5 server_scheduler=exponential", rounds=3).history
    assert [each["train/rate"] for each in history] == [0.1, 0.05, 0.025]
    assert [each["train/server_rate"] for each in history] == pytest.approx([1, 0.99, 0.9801])


def test_plateau_cuts_the_rate_and_remembers_that():
    made, again = (schedule("scheduler=plateau scheduler.patience=1") for _ in range(2))
    for score in (0.5, 0.6, 0.6, 0.55, 0.5):
        made.observe(score, higher_is_better=True)
    again.restore(made.state())
    again.observe(0.1, higher_is_better=True)
    assert (made.rate(6), again.rate(7)) == (0.5, 0.25)


def test_a_regime_wipes_momentum_and_sets_the_decay():
    data = clients_of([6])
    common = f"{ALL_TRAIN} algo=centralized optimizer.momentum=0.9"
    made = trained(
        f"{common} scheduler=regime scheduler.regimes=[{{start:1,lr:0.1}},{{start:3,lr:0.2,weight_decay:0.5}}]",
        data=data,
    )
    fresh = trainer(f"{common} optimizer.lr=0.2 optimizer.weight_decay=0.5", data=data)
    fresh.model = made.model
    made.advance(3)
    fresh.advance(3)
    torch.testing.assert_close(made.model.weights, fresh.model.weights)


def test_centralized_training_can_step_by_batch():
    overrides = (
        f"{ALL_TRAIN} algo=centralized scheduler=warmup_linear scheduler.warmup=1 scheduler.interval=batch rounds=2"
    )
    history = trained(overrides, data=clients_of([25])).history  # 3 batches in each of 2 epochs
    assert [each["train/rate"] for each in history] == pytest.approx([0.1 * 4 / 6, 0.1 / 6])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "scheduler=regime scheduler.regimes=[{start:1,lr:0.3},{start:2,lr:0.2},{start:5,lr:0.1}]",
            [0.3, 0.2, 0.2, 0.2, 0.1],
        ),
        ("scheduler=warmup_linear scheduler.warmup=1 optimizer.lr=0.3", [0.3, 0.2, 0.1, 0.1, 0.1]),
    ],
)
def test_an_extended_run_keeps_its_place_in_the_schedule(overrides, expected, tmp_path):
    run(*overrides.split(), "rounds=3", "local.steps=1", folder=tmp_path, quiet=True)
    run(f"resume={tmp_path}", "rounds=5", quiet=True)
    assert [line["train/rate"] for line in metrics_of(tmp_path)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("scheduler=regime scheduler.regimes=[{start:2,lr:0.1}]", "must start at 1"),
        (
            "scheduler=regime scheduler.regimes=[{start:1,lr:1},{start:9,lr:1},{start:5,lr:1}]",
            "must start at 1 and rise",
        ),
        ("scheduler=regime optimizer.lr=0.1", "optimizer.lr has no effect"),
        ("server_scheduler=ramp_decay server_optimizer.lr=2", "server_optimizer.lr has no effect"),
        ("scheduler=step scheduler.interval=batch", "steps by round"),
        ("scheduler=plateau data.val_fraction=0", "need validation rows"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides)


def test_a_run_of_no_rounds_gets_its_schedule_when_it_is_extended(tmp_path):
    run("scheduler=warmup_linear", "scheduler.warmup=1", "rounds=0", folder=tmp_path, quiet=True)
    run(f"resume={tmp_path}", "rounds=2", quiet=True)
    assert [line["train/rate"] for line in metrics_of(tmp_path)] == [0.1, 0.05]
