"""How often IFCA finds the four rotation groups of experiment=rotated_digits, from different initial models."""

import argparse

from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build

SETTING = "partition=iid shift=rotation algo=ifca clients_per_round=20 optimizer.lr=0.3 device.threads=1"


def groups_and_models(clusters: int, seed: int, rounds: int) -> set[tuple[float, int]]:
    """Each pair of a client's angle and the model that it chooses after training."""
    job = plan_run(Composer(), parse(f"{SETTING} algo.clusters={clusters} seed={seed}".split())).job
    trainer = build(job.config, PythonParts())[0].trainer
    for round in range(1, rounds + 1):
        trainer.advance(round)
    federation = trainer.setup.federation
    clients = trainer.clients(federation.trainable, "scoring", rounds, 0.0, 0.0)
    chosen = trainer.algorithm.best_fitting(clients, trainer.server_state(rounds))
    return set(zip(federation.shift[federation.trainable].tolist(), chosen.tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    for clusters in (4, 8):
        found = [groups_and_models(clusters, seed, options.rounds) for seed in range(options.seeds)]
        apart = [seed for seed, pairs in enumerate(found) if len({model for _, model in pairs}) == len(pairs)]
        exact = [seed for seed in apart if len(found[seed]) == 4]
        print(f"{clusters} models: no model serves two groups with the seeds {apart}; one for each group with {exact}")


if __name__ == "__main__":
    main()
