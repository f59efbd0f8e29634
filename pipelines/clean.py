"""Free the space of old checkpoints and of caches.

It lists first what it would remove, and asks. Without a terminal it needs --yes. Live runs, models, the checkpoint
that an unfinished run continues from, and files that it did not write are never touched.

examples:
  couplformer clean --dry-run
  couplformer clean --storage /data/runs --yes
"""

import contextlib
import logging
import sys
from typing import TYPE_CHECKING

from pipelines.runtime.console import tables
from pipelines.runtime.console.options import StorageOptions, flag
from pipelines.runtime.console.output import Output, size_text
from pipelines.runtime.errors import UsageError

if TYPE_CHECKING:
    from data_prep.files import Location

log = logging.getLogger("pipelines.clean")


class Options(StorageOptions):
    dry_run: bool = flag(False, "only list what would be removed")
    yes: bool = flag(False, "do not ask")


def run(options: Options) -> Output:
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.storage.cleaning import find_waste
    from pipelines.runtime.storage.records import CHECKPOINTS

    storage = storage_location(options.storage)
    found = {waste.folder.uri: waste for waste in find_waste(storage)}
    sizes = {folder: sum(waste.files.values()) for folder, waste in found.items()}
    items = [{"folder": folder, "bytes": sizes[folder], "what": waste.what} for folder, waste in found.items()]
    value = {"items": items, "bytes": sum(sizes.values()), "freed": 0}
    if not found:
        return Output(value, f"There is nothing to remove in {storage}.")
    rows = [
        {"in": folder.removeprefix(f"{storage}/"), "size": size_text(sizes[folder]), "what": waste.what}
        for folder, waste in found.items()
    ]
    listing = f"{tables.markdown(rows)}\n\n{size_text(sum(sizes.values()))} can be freed in {storage}."
    if options.dry_run:
        return Output(value, listing)

    log.info("%s", listing)
    if not options.yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise UsageError("nothing was removed, since there is no terminal to ask on; pass --yes")
        print("Remove all this? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            return Output(value, "Nothing was removed.")
    freed = sum(waste.remove() for waste in found.values())
    _tell_mlflow([waste.folder.parent for waste in found.values() if waste.folder.name == CHECKPOINTS], storage)
    return Output(value | {"freed": freed}, f"Freed {size_text(freed)}.")


def _tell_mlflow(runs: list["Location"], storage: "Location") -> None:
    """Take the removed checkpoints out of the runs' tags, in whichever store each run has."""
    from pipelines.runtime.tracking.checkpoint_tags import correct_checkpoint_tags
    from pipelines.runtime.tracking.client import stored_in

    by_store: dict[str, list[Location]] = {}
    for run in runs:
        with contextlib.suppress(UsageError):  # it has no store that can be found
            by_store.setdefault(stored_in(run, "run", None), []).append(run)
    for uri, folders in by_store.items():
        correct_checkpoint_tags(uri, folders, storage)


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
