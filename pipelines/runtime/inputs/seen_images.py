"""Which images a model was trained on, so that a score on them is never taken for a score on new ones.

A model's `config.json` lists them as `trained_on`: base64 of their `RECORD`s.
"""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from couplformer.saved import ModelConfig
from data_prep.dataset import PreparedSet
from data_prep.holdout import Fold, groups_in
from data_prep.index import exact_ids, source_ids, stored_ids
from pipelines.runtime.storage.prepared_sources import PREPARED_SOURCES, copy_with

# Counts among a model's scores. Each is left out if it is 0.
SEEN = "seen_in_training"
LEFT_OUT = "left_out"
WITH_SIBLINGS = "siblings_in_training"
COUNTS = (SEEN, WITH_SIBLINGS, LEFT_OUT)
ALONE = "never_held_out"  # by cross-validation
CHOSEN = "chosen_on_val"  # true if the scored images also chose the epoch or the threshold, and no others were scored
RECORD = np.dtype([("id", "<u8"), ("adler32", "<u4")])


def trained_on(data: PreparedSet, ancestors: Iterable[ModelConfig]) -> str:
    """List the training images together with those of the models that the run learns from."""
    own = _as_in_the_source(data.index)[data.is_in("train")]
    records = np.concatenate([own, *(_listed(with_list(one, data).trained_on) for one in ancestors)])
    _, once = np.unique(exact_ids(records["id"], records["adler32"]), return_index=True)
    return base64.b64encode(records[once].tobytes()).decode()


def split_as_in_training(config: ModelConfig, data: PreparedSet) -> PreparedSet:
    has_own_val = "val" in data.counts and not data.manifest.holdout
    holdout = Fold(*config.data_fold) if config.data_fold else config.data_holdout
    return data if has_own_val or not holdout else PreparedSet(data.folder, holdout, config.holdout_draw)


def with_list(config: ModelConfig, data: PreparedSet) -> ModelConfig:
    """List the images of a model of version 0.1.0, if its own data is this set or a prepared copy beside it."""
    if not config.has_unlisted_images:
        return config
    own = data.folder if data.manifest.fingerprint == config.data_fingerprint else None
    if not own and data.folder.parent.name == PREPARED_SOURCES:
        own = copy_with(str(config.data_fingerprint), data.folder.parent.parent)
    if not own:
        return config
    return replace(config, trained_on=trained_on(split_as_in_training(config, PreparedSet(own)), []))


def holds_most(data: PreparedSet, listed: str | None) -> bool:
    """Tell whether most of the listed images are among the set's training images."""
    records = _listed(listed)
    return 2 * _is_among(records, _as_in_the_source(data.index)[data.is_in("train")]).sum() > len(records)


def count_gone(data: PreparedSet, listed: str | None) -> int:
    """Count the listed images that the set no longer has."""
    stored = _records(stored_ids(data.index), data.index["adler32"].to_numpy())
    return int((~_is_among(_listed(listed), np.concatenate([stored, _as_in_the_source(data.index)]))).sum())


def is_seen(index: pa.Table, listed: str | None) -> np.ndarray:
    records = _listed(listed)
    stored = _records(stored_ids(index), index["adler32"].to_numpy())
    return _is_among(stored, records) | _is_among(_as_in_the_source(index), records)


def unseen(data: PreparedSet, split: str, *lists: str | None) -> PreparedSet:
    """Leave the listed images out of a split. If that would leave none, all stay, and `overlap` counts them."""
    rows = data.is_in(split)
    left_out = rows & np.any([is_seen(data.index, listed) for listed in lists], axis=0)
    return data.without(left_out) if 0 < left_out.sum() < rows.sum() else data


def overlap(data: PreparedSet, split: str, listed: str | None) -> dict[str, int]:
    """Count a split's images that were trained on, those that are left out, and those whose siblings were."""
    seen = is_seen(data.whole_index, listed)
    groups = groups_in(data.whole_index)
    scored = np.flatnonzero(data.is_kept)[data.is_in(split)]
    left_out = data.whole_index["split"].to_numpy()[~data.is_kept]
    counts = {
        SEEN: seen[scored].sum(),
        LEFT_OUT: len(left_out) if split == "all" else (left_out == split).sum(),
        WITH_SIBLINGS: (np.isin(groups[scored], groups[seen]) & ~seen[scored]).sum(),
    }
    return {name: int(count) for name, count in counts.items() if count}


def caveats(scores: Mapping[str, Any]) -> list[str]:
    """Word what `overlap` has found, to be shown beside the score."""
    sentences = {
        SEEN: "{} of the {} scored images were trained on, by this model or by one that it learned from, "
        "so the score overstates how it will do on new images",
        WITH_SIBLINGS: "{} of the {} scored images have a sibling in train (the same group, or a near-duplicate). "
        "A score on those overstates how it will do on new images",
        LEFT_OUT: "{} image(s) that were trained on are left out; {} are scored",
        ALONE: "{} image(s) are learned but not scored, since their class has no others but siblings; {} are scored",
        CHOSEN: "The epoch or the threshold was chosen on the scored images, which flatters the score",
    }
    return [text.format(scores[name], scores["count"]) for name, text in sentences.items() if scores.get(name)]


def _is_among(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Where either side lacks the second checksum, the first one decides."""
    found = np.isin(exact_ids(these["id"], these["adler32"]), exact_ids(those["id"], those["adler32"]))
    found |= np.isin(these["id"], those["id"][those["adler32"] == 0])
    return found | (these["adler32"] == 0) & np.isin(these["id"], those["id"])


def _as_in_the_source(index: pa.Table) -> np.ndarray:
    is_changed = index["original_id"].to_numpy() > 0
    adler32 = np.where(is_changed, index["original_adler32"].to_numpy(), index["adler32"].to_numpy())
    return _records(source_ids(index), adler32)


def _records(ids: np.ndarray, adler32: np.ndarray) -> np.ndarray:
    records = np.empty(len(ids), RECORD)
    records["id"] = ids
    records["adler32"] = adler32
    return records


def _listed(listed: str | None) -> np.ndarray:
    return np.frombuffer(base64.b64decode(listed or ""), RECORD)
