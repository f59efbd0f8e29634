"""The command line of the check. It ends with status 1 if a part failed, or if parity is unproven."""

import argparse
import json
import logging
import sys

from couplformer.check.processes import OK
from couplformer.check.report import text
from couplformer.check.schedule import PARTS, run_check
from couplformer.errors import CouplformerError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m couplformer.check", description="Check that Couplformer works on this machine, and how fast."
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this long (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON value")
    options = parser.parse_args()
    if not 0 < options.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("couplformer").setLevel(logging.INFO)
    try:
        result = run_check(options.device, options.only, options.minutes)
    except CouplformerError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted.\n")
    print(json.dumps(result, indent=2) if options.json else text(result))
    is_unproven = any(part["part"] == "parity" and part["status"] != OK for part in result["parts"])
    sys.exit(1 if result["verdict"] == "failed" or is_unproven else 0)


if __name__ == "__main__":
    main()
