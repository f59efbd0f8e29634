"""The part of the check that compares the device's JPEG decoder with Pillow's."""

import io
import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image

from couplformer.check.processes import FAILED, OK
from couplformer.hardware import choose_device
from couplformer.training.device import jpeg

KINDS = ("4:4:4", "4:2:2", "4:2:0", "grey")
SIZES = ((500, 375), (333, 500), (67, 41))  # width and height; odd ones end in a part of a block
MOST_ERROR = 2.0  # levels of 255, on average; decoders round, and enlarge the colours, in different ways


def jpeg_decoding(device: torch.device) -> dict[str, Any]:
    device = choose_device(str(device))
    files = {kind: [_file(size, kind) for size in SIZES] for kind in KINDS}
    encoded = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for kind in KINDS for file in files[kind]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        decoded = iter(jpeg.decode_all(encoded, device))  # as one batch, as in training
    if fallbacks := [str(warning.message) for warning in caught if "Pillow" in str(warning.message)]:
        return {"status": "unavailable", "error": fallbacks[0]}

    rows = []
    for kind in KINDS:
        errors = []
        for file in files[kind]:
            expected = np.array(Image.open(io.BytesIO(file)).convert("RGB"), dtype=np.float32)
            errors.append(float(np.abs(next(decoded).permute(1, 2, 0).cpu().numpy() - expected).mean()))
        rows.append({"files": kind, "mean_error": max(errors), "status": OK if max(errors) <= MOST_ERROR else FAILED})
    return {"rows": rows, "status": FAILED if any(row["status"] == FAILED for row in rows) else OK}


def _file(size: tuple[int, int], kind: str) -> bytes:
    """A picture of soft blots, whose three channels differ."""
    blots = np.random.default_rng(0).integers(256, size=(size[1] // 32 + 2, size[0] // 32 + 2, 3), dtype=np.uint8)
    picture = Image.fromarray(blots).resize(size, Image.Resampling.BICUBIC)
    file = io.BytesIO()
    if kind == "grey":
        picture.convert("L").save(file, "JPEG", quality=90)
    else:
        picture.save(file, "JPEG", quality=90, subsampling=kind)
    return file.getvalue()
