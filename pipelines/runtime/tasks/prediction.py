"""A model's answers for image files."""

import contextlib
import hashlib
import io
import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from couplformer.precision import without_tf32
from couplformer.saved import config_of
from couplformer.tasks.average_precision import encoded_mask
from couplformer.tasks.detection import Detection
from couplformer.tasks.drawing import drawn
from data_prep.files import Location
from data_prep.images import UnreadableImageError, decode
from pipelines.runtime.console.output import printable
from pipelines.runtime.console.progress import progress
from pipelines.runtime.errors import UsageError

log = logging.getLogger(__name__)

QUIET_FILES = 10
BOX = ("x", "y", "width", "height")


@without_tf32()
def classify(model: nn.Module, files: list[str], batch_size: int, top: int) -> list[dict[str, Any]]:
    """`label` is the model's decision. With a threshold it need not be the likeliest class, which `top` starts with."""
    config, device = config_of(model), next(model.parameters()).device
    rows: list[dict[str, Any]] = []
    pictures = _pictures(files, rows)
    while batch := [(row, config.preprocessing(picture)) for row, picture in itertools.islice(pictures, batch_size)]:
        with torch.inference_mode():
            logits = model(torch.from_numpy(np.stack([inputs for _, inputs in batch])).to(device))
        for (row, _), label, scores in zip(
            batch, config.decide(logits).tolist(), logits.softmax(-1).cpu(), strict=True
        ):
            likeliest = scores.topk(min(top, len(scores))).indices.tolist()
            named = [{"label": config.classes[one], "score": float(scores[one])} for one in (label, *likeliest)]
            row |= named[0] | {"top": named[1:]}
    return rows


def _pictures(files: list[str], rows: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], Image.Image]]:
    """Adds a row for each file. One that cannot be read gets an `error`, and does not cost the others their answers."""
    with progress(len(files)) if len(files) > QUIET_FILES else contextlib.nullcontext() as update:
        for file in files:
            rows.append(row := {"image": file})
            try:
                picture = read_picture(file)
            except UsageError as error:
                if len(files) == 1:
                    raise
                row["error"] = str(error)
                log.warning(printable(row["error"]))
            else:
                yield row, picture
            if update:
                update(len(rows), f"looked at {len(rows)}/{len(files)} images")


@without_tf32()
def detect(model: nn.Module, files: list[str], min_score: float, out: Location) -> list[dict[str, Any]]:
    config = config_of(model)
    rows: list[dict[str, Any]] = []
    task, uses = Detection(model, config.preprocessing), Counter(map(os.path.basename, set(files)))
    for row, picture in _pictures(files, rows):
        name = os.path.basename(file := row["image"])
        found = [one for one in task.detect(picture) if one["score"] >= min_score]
        # Never the original's name, nor that of a picture from another folder
        apart = f".{hashlib.sha256(os.fsencode(file)).hexdigest()[:6]}" * (uses[name] > 1)
        drawn(picture, found, config.classes).save(content := io.BytesIO(), "JPEG", quality=92)
        (copy := out / f"{name}{apart}.objects.jpg").write(content.getvalue(), durable=False)
        objects = [
            one
            | {"label": config.classes[one["label"]]}
            | ({"category_id": config.category_ids[one["label"]]} if config.category_ids else {})
            | ({"mask": encoded_mask(one, *picture.size)} if "mask" in one else {})
            for one in found
        ]
        row |= {"objects": objects, "drawn": copy.uri}
    return rows


def flat_rows(row: dict[str, Any]) -> list[dict[str, Any]]:
    """One image's answer for a table: a line, or a line for each object."""
    line: dict[str, Any] = {key: row.get(key) for key in ("image", "label", "score", "error")}
    for rank, one in enumerate(row.get("top", ()), 1):
        line |= {f"top{rank}_label": one["label"], f"top{rank}_score": one["score"]}
    boxes = [
        line | {"label": one["label"], "score": one["score"]} | dict(zip(BOX, one["box"], strict=True))
        for one in row.get("objects", ())
    ]
    return boxes or [line]


def read_picture(file: str) -> Image.Image:
    try:
        return decode(Path(file).read_bytes())
    except (UnreadableImageError, OSError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from error
