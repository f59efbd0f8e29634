"""`python -m couplformer.benchmark`: the benchmark without Ray or MLflow."""

import argparse
import contextlib
import json
import logging
from pathlib import Path

from couplformer.benchmark.arguments import add_arguments
from couplformer.benchmark.report import REPORT_FILES, table, write_report
from couplformer.benchmark.suite import run_benchmark
from couplformer.errors import CouplformerError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m couplformer.benchmark", description="Speed and memory, side by side."
    )
    add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON value")
    parser.add_argument("--overwrite", action="store_true", help="also replace files that it did not write")
    options = parser.parse_intermixed_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("couplformer").setLevel(logging.INFO)
    try:
        if options.out:
            Path(options.out).mkdir(parents=True, exist_ok=True)  # fail now, and not after the timing
        if options.out and not options.overwrite:
            _check_is_free(Path(options.out))
        result = run_benchmark(options)
    except (CouplformerError, FileExistsError, NotADirectoryError, PermissionError) as error:
        parser.exit(2, f"error: {error}\n")
    print(json.dumps(result, indent=2) if options.json else table(result))
    if options.out:
        write_report(result, Path(options.out))


def _check_is_free(folder: Path) -> None:
    """Refuse to replace anything but an earlier report, which is known by a table that its JSON file gives."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads((folder / "benchmark.json").read_text())
        if (folder / "benchmark.md").read_text() == table(earlier) + "\n":
            return
    if taken := [name for name in REPORT_FILES if (folder / name).exists()]:
        raise CouplformerError(f"{folder / taken[0]} exists; choose another --out, or pass --overwrite to replace it")


if __name__ == "__main__":
    main()
