"""A model's answers for image files."""

import hashlib
import io
import os
from collections import Counter
from typing import Any

import torch
from torch import nn

from couplformer.saved import config_of
from couplformer.tasks.average_precision import encoded_mask
from couplformer.tasks.detection import Detection
from couplformer.tasks.drawing import drawn
from data_prep.files import Location
from pipelines.runtime.models import read_picture
from pipelines.runtime.progress import progress


def classify(model: nn.Module, files: list[str], batch_size: int, top: int) -> list[dict[str, Any]]:
    config, device, rows = config_of(model), next(model.parameters()).device, []
    for first in range(0, len(files), batch_size):
        batch = files[first : first + batch_size]
        inputs = torch.stack([torch.from_numpy(config.preprocessing(read_picture(file))) for file in batch])
        with torch.inference_mode():
            best = model(inputs.to(device)).softmax(-1).topk(min(top, len(config.classes)))
        for file, scores, labels in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
            ranked = [
                {"label": config.classes[label], "score": score} for label, score in zip(labels, scores, strict=True)
            ]
            rows.append({"image": file, **ranked[0], "top": ranked})
    return rows


def detect(model: nn.Module, files: list[str], min_score: float, out: Location) -> list[dict[str, Any]]:
    config, rows = config_of(model), []
    task, uses = Detection(model, config.preprocessing), Counter(map(os.path.basename, set(files)))
    with progress(len(files)) as update:
        for file in files:
            picture, name = read_picture(file), os.path.basename(file)
            found = [one for one in task.detect(picture) if one["score"] >= min_score]
            # Never the original's name, nor that of a picture from another folder
            apart = f".{hashlib.sha256(os.fsencode(file)).hexdigest()[:6]}" * (uses[name] > 1)
            drawn(picture, found, config.classes).save(content := io.BytesIO(), "JPEG", quality=92)
            (copy := out / f"{name}{apart}.objects.jpg").write(content.getvalue(), durable=False)
            objects = [
                one
                | {"label": config.classes[one["label"]]}
                | ({"mask": encoded_mask(one, *picture.size)} if "mask" in one else {})
                for one in found
            ]
            rows.append({"image": file, "objects": objects, "drawn": copy.uri})
            update(len(rows), f"looked at {len(rows)}/{len(files)} images")
    return rows
