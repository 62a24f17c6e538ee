"""The time of a round's dense products alone, if every core ran them at the rate of its best matrix product."""

import tempfile
import timeit
from pathlib import Path

import torch
from workloads import HERE, WORKLOADS

from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.engines.stacked.kernels.factors import product
from fl_experiments.engines.workload import measure_workload

ROWS = ["niid", "cnn", "dropout_cnn", "2nn_momentum", "linear", "mlp", "lenet", "one_client", "resnet18"]
ROWS += ["vit", "lstm", "gru", "lstm_lm", "lora", "cnn_bn", "resnet20_bn", "resnet18_gn"]


def products_in_a_round(overrides: list[str]) -> float:
    """A layer multiplies once forward and twice backward. The first, or a frozen one, needs one gradient less."""
    config = plan_run(Composer(HERE), parse([*overrides, "engine=loop"])).job.config
    setup = build(config, PythonParts())[0].trainer.setup
    train = setup.federation.train
    one_row = measure_workload(setup.context, setup.federation.rows, train.rows[:1])
    first_layer, _ = next(iter(one_row.layers.values()))
    rows = min(config["clients_per_round"], len(train.sizes)) * train.sizes.mean() * (config["local"]["epochs"] or 1)
    return rows * (3 * one_row.products - one_row.frozen_products - first_layer)


def main() -> None:
    cores, matrix = torch.get_num_threads(), torch.randn(1024, 1024)
    torch.set_num_threads(1)
    ways = (lambda: matrix @ matrix, lambda: product(matrix, matrix))  # torch's two libraries
    rate = 1024**3 / min(min(timeit.repeat(way, number=1, repeat=30)) for way in ways)
    print(f"{cores} cores of {2 * rate / 1e9:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        for name in ROWS:
            seconds = products_in_a_round(WORKLOADS[name].words(Path(scratch))) / (cores * rate)
            print(f"{name:<14}{1000 * seconds:>8.1f} ms a round")


if __name__ == "__main__":
    main()
