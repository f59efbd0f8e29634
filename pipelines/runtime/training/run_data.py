"""Opening a run's data, so that a source is read as it was when the run, or the one that it goes on from, began."""

import contextlib
import logging

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.images import PixelRange
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.inputs.models import absolute
from pipelines.runtime.inputs.sample_picture import tell_of_holdout, tell_of_siblings, write_picture
from pipelines.runtime.locations import input_text
from pipelines.runtime.storage.model_folders import names_folder
from pipelines.runtime.storage.prepared_sources import PICTURE, source_of
from pipelines.runtime.storage.records import SAFE_DEFAULTS
from pipelines.runtime.storage.run_folder import OwnRange, RunFolder

log = logging.getLogger(__name__)


def open_for_run(recipe: Recipe, run: RunFolder, storage: Location) -> PreparedSet:
    data = open_data(
        recipe.data.path,
        storage,
        recipe.data.held_out,
        recipe.ray.address,
        allow_one_class=not recipe.distill.labels,
        draw=recipe.data.draw or run.draw(),
        pixel_range=_earlier_range(recipe, run),
        patterns=recipe.data.patterns,
        fingerprint=run.record()["data_fingerprint"] if run.exists() else None,
    )
    if source_of(data.folder) and not run.exists():
        _leave_picture(data.folder)
    if not run.exists():
        tell_of_siblings(data)
        tell_of_holdout(data)
    if recipe.distill.labels and (warning := data.holdout_warning()):
        log.warning(warning)
    return data


def _leave_picture(folder: Location) -> None:
    with contextlib.suppress(OSError):  # the storage's sets may be read-only
        if not (folder / PICTURE).is_file():
            write_picture(folder)
        log.info("To check the labels, look at %s", folder / PICTURE)


def how_it_was_read(data: PreparedSet) -> dict[str, object]:
    """Return what a run records of its data, besides the fingerprint."""
    pixel_range = None if data.manifest.depth else data.manifest.pixel_range
    source = source_of(data.folder) or data.folder.uri
    return {"source": source, "draw": data.draw, "pixel_range": pixel_range, SAFE_DEFAULTS: True}


def _earlier_range(recipe: Recipe, run: RunFolder) -> PixelRange | OwnRange | None:
    """Find how deep images were made 8-bit. New files must not change that, or the model would see other values."""
    path = Location.of(input_text(recipe.data.path))
    if source_of(path) or not path.is_local:
        return None
    if not run.exists():
        if not (recipe.model.init and names_folder(start := absolute(recipe.model.init))):
            return None
        run = RunFolder(Location.of(start))
        if not run.exists() or Location.of(input_text(run.source())) != path:
            return None
    recorded = run.record()["pixel_range"]
    return (recorded[0], recorded[1]) if isinstance(recorded, list) else recorded
