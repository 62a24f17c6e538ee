"""The time to repeat a finished sweep of 2,000 short jobs, against the time that it took to run.

It fails if repeating takes a tenth of that time or more.

Run: python benchmarks/repeated_sweep.py
"""

import subprocess
import sys
import tempfile
import time

SWEEP = "-m algo=fedavg,fedprox optimizer.lr=range(0.05,0.525,0.05) seed=range(100) rounds=5"


def seconds_for(folder: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "fl_experiments", *SWEEP.split(), f"hydra.sweep.dir={folder}"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        first, second = seconds_for(folder), seconds_for(folder)
    print(f"Running took {first:.1f} s, and repeating {second:.1f} s ({second / first:.1%}).")
    sys.exit(second >= first / 10)


if __name__ == "__main__":
    main()
