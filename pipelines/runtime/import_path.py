"""Letting Python find users' modules without letting them shadow ours."""

import sys
from pathlib import Path


def search_last(*folders: str) -> None:
    # An editable install is consulted only after the whole path, so our own root has to be on it first.
    for folder in (str(Path(__file__).parents[2]), *folders):
        if folder not in sys.path:
            sys.path.append(folder)
