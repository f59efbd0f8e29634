"""A two-class set in which one class is rare, as a table of a CIFAR-10 that lies in class folders.

    python examples/rare_class.py cifar10/ rare.csv

Each split has 50 ships to one airplane. `train` and `val` come from CIFAR-10's training images.
"""

import argparse
import csv
from pathlib import Path

RATIO = 50
SHIPS = {"train": ("train", 0, 4000), "val": ("train", 4000, 5000), "test": ("test", 0, 1000)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("table", type=Path)
    options = parser.parse_args()
    rows = [("path", "label", "split")]
    for split, (folder, first, stop) in SHIPS.items():
        for label, fewer in (("ship", 1), ("airplane", RATIO)):
            if not (pictures := options.cifar10 / folder / label).is_dir():
                parser.error(f"{pictures} is not a folder")
            files = sorted(pictures.resolve().iterdir())
            rows += [(str(file), label, split) for file in files[first // fewer : stop // fewer]]
    with options.table.open("x", newline="") as table:
        csv.writer(table).writerows(rows)


if __name__ == "__main__":
    main()
