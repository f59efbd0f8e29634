"""How long a command makes its user wait, for one or more installations in turn.

    python benchmarks/start.py .venv/bin/couplformer other/.venv/bin/couplformer

The quick start runs in an empty folder, and is timed until it shows its first step. A first round is not counted: it
builds the kernels and compiles the modules.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BARE = [sys.executable, "-c", "import pydantic, rich, yaml"]
COMMANDS = {"train": "step 1/", "--help": None, "runs": None, "train train.epoch=1": None}


def seconds(command: list[str], until: str | None) -> float:
    """Time a command to its end, or to the first line that holds `until`."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:  # type: ignore[call-overload]
            has_shown = any(until and until in line for line in process.stdout)
            waited = time.perf_counter() - started
            process.terminate()
            process.communicate()
    if until and not has_shown:
        raise SystemExit(f"{' '.join(command)} ended without a step")
    return waited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{BARE[-1]}: {statistics.median(seconds(BARE, None) for _ in range(5)):.2f} s")
    for words, until in COMMANDS.items():
        commands = [[str(program.absolute()), *words.split()] for program in options.programs]
        rounds = [[seconds(command, until) for command in commands] for _ in range(1 + options.rounds)][1:]
        medians = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{words}: {', '.join(f'{median:.2f} s' for median in medians)}", flush=True)


if __name__ == "__main__":
    main()
