import pytest
import torch

from fl_experiments import InputError
from tests.built_in import FedAdagrad, FedAdam, FedYogi, adamw
from tests.helpers import ALL_TRAIN, COMPOSER, clients_of, trained, trainer


def descend(make, gradients):
    weight = torch.ones(1, dtype=torch.float64)
    optimizer = make([weight])
    for gradient in gradients:
        weight.grad = torch.tensor([gradient], dtype=torch.float64)
        optimizer.step()
    return weight.item()


def test_the_adaptive_server_optimizers_by_hand():
    # tau = 1, so v starts at 1. With gradients 3 and 1 and both betas 1/2, m is 1.5 and then 1.25.
    for make, first, second in [
        (lambda p: FedAdam(p, 0.1, betas=(0.5, 0.5), tau=1.0), 5, 3),
        (lambda p: FedYogi(p, 0.1, betas=(0.5, 0.5), tau=1.0), 5.5, 5),
        (lambda p: FedAdagrad(p, 0.1, beta=0.5, tau=1.0), 10, 11),
    ]:
        expected = 1 - 0.15 / (first**0.5 + 1) - 0.125 / (second**0.5 + 1)
        assert descend(make, [3, 1]) == pytest.approx(expected)


def test_adamw_without_bias_correction_by_hand():
    settings = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 0.0, "weight_decay": 0.5}
    uncorrected = settings | {"correct_bias": False, "betas": (0.5, 0.99)}
    assert descend(lambda p: adamw(p, **uncorrected), [2]) == pytest.approx(0.95 - 0.5)
    assert descend(lambda p: adamw(p, **settings), [2]) == pytest.approx(0.95 - 0.1)


@pytest.mark.parametrize("group", ["optimizer", "server_optimizer", "scheduler", "server_scheduler"])
def test_every_option_trains(group):
    work = "model=linear partition=iid partition.clients=2 local.steps=4 local.batch_size=null rounds=6"
    for option in COMPOSER.options(group):
        made = trained(f"{group}={option} {work}", rounds=6)
        assert made.history[-1]["train/loss"] < made.history[0]["train/loss"] - 0.02, option


def test_server_momentum_is_fedavgm():
    plain = trainer()
    moving = trainer("server_optimizer.momentum=0.9")
    start = plain.model.weights
    plain.advance(1)
    moving.advance(1)
    first_step = plain.model.weights - start
    plain.advance(2)
    moving.advance(2)
    torch.testing.assert_close(moving.model.weights, plain.model.weights + 0.9 * first_step)


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(InputError, match="needs a closure"):
        trainer(optimizer={"_target_": "torch.optim.LBFGS", "lr": 0.1})


def test_any_other_torch_optimizer_runs_on_the_loop_engine():
    made = trained(optimizer={"_target_": "torch.optim.RAdam", "lr": 0.1})
    assert made.setup.engine.name == "loop"
    assert made.history[1]["train/loss"] < made.history[0]["train/loss"]


def changes(overrides):
    made = trainer(f"{ALL_TRAIN} model.hidden=[4] model.norm=group {overrides}", data=clients_of([6]))
    before = {name: tensor.clone() for name, tensor in made.context.module.state_dict().items()}
    made.advance(1)
    made.context.layout.write(made.model)
    return before, {name: tensor - before[name] for name, tensor in made.context.module.state_dict().items()}


@pytest.mark.parametrize("how", ["engine=loop", "engine=stacked", "optimizer.momentum=0.5", "algo=centralized"])
def test_groups_scale_the_rate_and_the_decay_and_freeze(how):
    before, plain = changes(how)
    _, grouped = changes(
        f"{how} optimizer.weight_decay=2 params.decay_biases=false params.no_decay_types=[GroupN*] "
        "params.lr_scale=[{match:output,scale:3}] params.decay_scale=[{match:output.w*,scale:0.5}] "
        "params.freeze=[hidden1.bias] scheduler=warmup_constant scheduler.warmup=1"
    )
    expected = plain | {
        "hidden1.weight": plain["hidden1.weight"] - 0.2 * before["hidden1.weight"],
        "hidden1.bias": torch.zeros_like(plain["hidden1.bias"]),
        "output.weight": 3 * (plain["output.weight"] - 0.1 * before["output.weight"]),
        "output.bias": 3 * plain["output.bias"],
    }
    torch.testing.assert_close(grouped, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("params.train=[outptu]", "matches no tensor"),
        ("params.lr_scale=[{match:none,scale:2}]", "matches no tensor"),
        ("params.no_decay_types=[LayerNorm]", "has no LayerNorm"),
        ("params.freeze=[*]", "left to train"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides)
