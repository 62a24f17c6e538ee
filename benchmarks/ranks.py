"""The bytes that a rank sends in a round, and the round's time, with 1 and 2 ranks of one thread each on loopback.

The bytes are the operating system's count of what rank 1 writes, so this needs Linux.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from fl_experiments import from_tensors, run

CLIENTS, ROWS = 32, 600
COMMON = "device=cpu device.threads=1 model.hidden=[200,200] data.val_fraction=0 data.test_fraction=0"
MODEL_BYTES = 4 * (785 * 200 + 201 * 200 + 201 * 10)
WORKLOADS = {
    f"{name}, {cohort} clients": f"{overrides} clients_per_round={cohort}"
    for name, overrides in (("FedAvg", ""), ("SCAFFOLD", "algo=scaffold"), ("Median", "aggregator=median"))
    for cohort in (8, 32)
}


def measure(folder: Path, rounds: int) -> None:
    """As one rank. A run of one round is taken from a longer one, which leaves out what is sent at the start."""
    rows, rank, found = torch.arange(CLIENTS * ROWS), os.environ["RANK"], {}
    x = torch.rand(len(rows), 784, generator=torch.Generator().manual_seed(0))
    data = from_tensors(x, rows // CLIENTS % 10, client=rows % CLIENTS)
    for number, (name, overrides) in enumerate(WORKLOADS.items()):
        written = []
        for length in (1, 1 + rounds):
            before, place = psutil.Process().io_counters().write_chars, folder / f"{number}_{length}"
            run(*f"{COMMON} {overrides} rounds={length}".split(), data=data, folder=place, quiet=True)
            written.append(psutil.Process().io_counters().write_chars - before)
        if rank == "0":
            lines = (place / "metrics.jsonl").read_text().splitlines()[1:]
            found[name] = statistics.median(json.loads(line)["time/train_seconds"] for line in lines)
        else:
            found[name] = (written[1] - written[0]) / rounds
    (folder / f"rank_{rank}.json").write_text(json.dumps(found))


def launch(ranks: int, rounds: int) -> list[dict[str, float]]:
    """By workload, the seconds of a round on rank 0, and the bytes that each other rank sent in it."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", __file__, f"--rounds={rounds}"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        subprocess.run([*command, f"--as-rank-in={folder}"], env=environment, check=True)
        return [json.loads(Path(folder, f"rank_{rank}.json").read_text()) for rank in range(ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--as-rank-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank_in:
        return measure(options.as_rank_in, options.rounds)
    (alone,), (together, sent) = launch(1, options.rounds), launch(2, options.rounds)
    print("| A round of | 1 rank | 2 ranks | Sent by a rank | In models |\n|---|---|---|---|---|")
    for name in WORKLOADS:
        times = f"{1000 * alone[name]:,.0f} ms | {1000 * together[name]:,.0f} ms"
        print(f"| {name} | {times} | {sent[name] / 1e6:.2f} MB | {sent[name] / MODEL_BYTES:.1f} |")


if __name__ == "__main__":
    main()
