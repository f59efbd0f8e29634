"""`python -m couplformer.benchmark`: the benchmark without Ray or MLflow."""

import argparse
import json
import logging
from pathlib import Path

from couplformer.benchmark.arguments import add_arguments
from couplformer.benchmark.report import table, write_report
from couplformer.benchmark.suite import run_benchmark
from couplformer.errors import CouplformerError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m couplformer.benchmark", description="Speed and memory, side by side."
    )
    add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON value")
    options = parser.parse_intermixed_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("couplformer").setLevel(logging.INFO)
    try:
        if options.out:
            Path(options.out).mkdir(parents=True, exist_ok=True)  # fail now, and not after the timing
        result = run_benchmark(options)
    except (CouplformerError, FileExistsError, NotADirectoryError, PermissionError) as error:
        parser.exit(2, f"error: {error}\n")
    print(json.dumps(result, indent=2) if options.json else table(result))
    if options.out:
        write_report(result, Path(options.out))


if __name__ == "__main__":
    main()
