"""What a run takes over from `model.init` and `distill.teacher`, and telling the user so."""

import json
import logging
from dataclasses import replace

from torch import Tensor, nn

from couplformer.saved import CONFIG, ModelConfig, config_of
from couplformer.transfer import class_layers, kept_classes
from data_prep.dataset import PreparedSet
from pipelines.runtime.console.output import first_names, printable
from pipelines.runtime.inputs import seen_images
from pipelines.runtime.storage.model_folders import config_in
from pipelines.runtime.storage.records import SAFE_DEFAULTS
from pipelines.runtime.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

NAMES_SHOWN = 5


def ancestors(run: RunFolder) -> list[ModelConfig]:
    """Read the configurations that a started run has kept of the models that it learns from."""
    found = []
    if run.origin.is_file():
        start = ModelConfig.from_json(json.dumps(run.origin.read_json()["config"]), run.origin)
        if not (start.is_head_only and run.recipe().train.fit_head):  # or all that it has learned is replaced
            found.append(start)
    if (run.teacher / CONFIG).is_file():
        found.append(config_in(run.teacher))
    return found


def trained_on(run: RunFolder, data: PreparedSet) -> str:
    return seen_images.trained_on(data, ancestors(run))


def inherited_images(run: RunFolder, data: PreparedSet) -> str:
    """List only the images that the run's ancestors were trained on."""
    return trained_on(run, data.without(data.is_in("train")))


def with_images(config: ModelConfig, run: RunFolder, data: PreparedSet, is_head_only: bool) -> ModelConfig:
    """Note what a trained model has learned from. `is_head_only` tells whether this run changed only its last layer."""
    is_head_only &= not any(one.data_fingerprint for one in ancestors(run))
    return replace(config, trained_on=trained_on(run, data), is_head_only=is_head_only)


def unseen(run: RunFolder, data: PreparedSet) -> PreparedSet:
    """Leave the images that the run or its ancestors train on out of the splits that it is scored on."""
    if run.record().get(SAFE_DEFAULTS):  # a run of an earlier version goes on as it began
        listed = trained_on(run, data)
        for split in ("val", "test"):
            data = seen_images.unseen(data, split, listed)
    return data


def warn_of_seen_images(run: RunFolder, data: PreparedSet) -> None:
    if (split := data.scored_split) is None:
        return
    data = unseen(run, data)
    counts = seen_images.overlap(data, split, trained_on(run, data))
    for caveat in seen_images.caveats(counts | {"count": data.counts[split]}):
        log.warning(caveat.replace("were trained on", "are trained on"))
    if data.draw and any(seen_images.with_list(one, data).has_unlisted_images for one in ancestors(run)):
        log.warning("The earlier model does not list its images, so it may have trained on some that are now in val")


def describe_new_data(start: ModelConfig, data: PreparedSet) -> str | None:
    """Say how the data differs from that of the model that a run starts from, if that model lists its images."""
    if start.data_fingerprint == data.manifest.fingerprint:
        return "The data has not changed since that model was trained."
    if not (listed := seen_images.with_list(start, data).trained_on):
        return None
    new = int((~seen_images.is_seen(data.index, listed))[data.is_in("train")].sum())
    gone = seen_images.count_gone(data, listed)
    if not new and not gone:
        return "That model had the same training images; labels or held-out images have changed."
    return (
        f"The data has changed since that model was trained: {new} of the {data.counts['train']} training images "
        f"are new to it, and {gone} of its own are gone."
    )


def describe_start(name: str, source: nn.Module, taken: dict[str, Tensor], config: ModelConfig) -> str:
    """Say what a model takes from `source`, and what is left out."""
    old = config_of(source)
    has_their_layer = any(key.startswith(class_layers(source)) for key in taken)
    places = kept_classes(old, config.classes) if has_their_layer else {}
    kept = sorted(places)
    if len(kept) == len(old.classes) == len(config.classes):
        classes = f"All {len(kept)} classes are kept"
    elif kept:
        groups = {
            "kept": kept,
            "new": sorted(set(config.classes) - set(kept)),
            "left out": sorted(set(old.classes) - {old.classes[place] for place in places.values()}),
        }
        classes = "Classes " + "; ".join(f"{what}: {_counted(names)}" for what, names in groups.items() if names)
    elif not old.classes:
        classes = "It has no classes, and a layer for yours is learned"
    else:
        classes = f"Its layer for its own {len(old.classes)} classes is left out, and a new one is learned"
    values = sum(tensor.numel() for tensor in source.state_dict().values())
    share = min(1.0, sum(tensor.numel() for tensor in taken.values()) / values)
    return printable(f"Starting from {name}, with {share:.0%} of its weights. {classes}.")


def _counted(names: list[str]) -> str:
    return f"{len(names)} ({first_names(names, NAMES_SHOWN)})"
