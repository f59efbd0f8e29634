"""The part of the check that compares whole shipped models with their plain form, in each way that they can run."""

import collections
import copy
from collections.abc import Iterator
from typing import Any

import timm
import torch
from torch import Tensor

from couplformer import backends, precision
from couplformer.backends import parity
from couplformer.check.processes import FAILED, OK
from couplformer.hardware import choose_device
from couplformer.inference import optimize_for_inference

# Each with its arguments, and whether it is also compiled, which takes a minute.
MODELS: list[tuple[str, dict[str, Any], bool]] = [
    ("couplformer_cifar", {}, False),
    ("couplformer_tiny", {"merge": "mean"}, False),
    ("couplformer_tiny.swin_in1k", {}, True),
    ("couplformer_tiny", {}, True),
]
FLOAT32_TOLERANCE = 1e-2  # not less, since a rounding can change which channel `pool` takes
TIMES_PLAINS_ERROR = 3  # in 16 bits, where the plain form is itself far from its float32 result


def whole_models(device: torch.device) -> dict[str, Any]:
    device = choose_device(str(device))
    with precision.without_tf32():
        rows = [row for model in MODELS for row in _rows(*model, device)]
    return {"rows": rows, "status": FAILED if any(row["status"] == FAILED for row in rows) else OK}


def _rows(name: str, arguments: dict[str, Any], compiles: bool, device: torch.device) -> Iterator[dict[str, Any]]:
    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    model: Any = timm.create_model(name, **arguments).to(device)
    for parameter in model.parameters():  # or the biases, the tables and v's convolution would all be zero
        parameter.data += 0.02 * torch.randn_like(parameter)
    plain = copy.deepcopy(model)
    plain.set_implementation("plain")
    images = torch.randn(8 if on_gpu else 1, *model.pretrained_cfg["input_size"], device=device)
    expected = _results(plain, images, torch.float32)

    fastest = precision.compute_dtype("auto", device)
    for dtype in dict.fromkeys([torch.float32, fastest]):
        forms = {"eager": _results(model, images, dtype)}
        if dtype == fastest and compiles and on_gpu:
            forms["compiled"] = _results(torch.compile(model), images, dtype)
        if dtype == fastest and (compiles or not on_gpu):
            optimised = optimize_for_inference(model)
            with precision.autocast(dtype, device):
                optimised(images.flip(0))  # on a GPU this records, and the next call replays
                forms["optimised"] = {"the result": optimised(images).float()}
        with precision.autocast(dtype, device):
            backend = backends.for_input("native", torch.zeros(1, 1, 1, 8, device=device))
        plains = expected if dtype == torch.float32 else _results(plain, images, dtype)
        for form, results in forms.items():
            found = []
            for what, ours in results.items():
                own_error = parity.difference(what, plains[what], expected[what], 0).size
                tolerance = max(FLOAT32_TOLERANCE, TIMES_PLAINS_ERROR * own_error)
                found.append(parity.difference(what, ours, expected[what], tolerance))
            worst = max(found, key=lambda difference: difference.size / difference.tolerance)
            yield {
                "model": ",".join([name, *(f"{key}={value}" for key, value in arguments.items())]),
                "form": form,
                "backend": backend.name,
                "precision": next(key for key, value in precision.DTYPES.items() if value == dtype),
                "status": OK if worst.is_close else FAILED,
                "detail": str(worst),
            }


def _results(model: Any, images: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    with precision.autocast(dtype, images.device):
        logits = model(images).float()
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(logits.sin().sum(), list(parameters.values()))
    # By kind, such as `attn.gain`. In one vector, the large matrices would hide any error in the small tables.
    kinds = collections.defaultdict(list)
    for name, gradient in zip(parameters, gradients, strict=True):
        kinds[".".join(name.removeprefix("_orig_mod.").split(".")[-2:])].append(gradient.flatten())
    return {"the result": logits.detach()} | {f"the gradient of {kind}": torch.cat(kinds[kind]) for kind in kinds}
