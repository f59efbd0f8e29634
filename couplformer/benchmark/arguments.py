"""The command line that `couplformer benchmark` and `python -m couplformer.benchmark` share. It imports no torch."""

import argparse
import re
from typing import Any

MODES = {
    "eager": "inference, as the model comes",
    "optimized": "after optimize_for_inference; other models are compiled",
    "compiled": "torch.compile with frozen weights",
    "onnx": "ONNX Runtime on the CPU",
    "int8": "after optimize_for_inference(int8=True), on the CPU",
    "onnx-int8": "the file that `export --int8` writes",
    "openvino": "OpenVINO on the CPU, in float32, if you have installed it",
    "openvino-int8": "the same after NNCF's post-training quantisation",
    "predictor": "Predictor on decoded photographs of 500 x 375 pixels, with resizing and answers",
    "train": "a step with AdamW, eager",
    "train-compiled": "the same under torch.compile",
}
PRECISIONS = ("fp32", "bf16", "fp16")
OURS = "couplformer_tiny"
MEAN = "couplformer_tiny,merge=mean"
FAST = "couplformer_tiny.swin_in1k_fast"
TWIN = "couplformer_tiny,attention=full"
SWIN = "swin_tiny_patch4_window7_224,drop_path_rate=0"
TINY_VIT = "tiny_vit_21m_224.dist_in22k_ft_in1k"  # without the tag it has 21,841 classes
DEFAULTS: dict[str, Any] = {
    "models": [f"{OURS}@eager,optimized,train", TWIN, SWIN, "deit_small_patch16_224", "convnext_tiny"],
    "modes": ["eager", "train"],
    "batch_sizes": [8],
    "precisions": ["fp32"],
    "repeats": 7,
}
HEADLINE = "headline"
PRESETS: dict[str, dict[str, Any]] = {
    HEADLINE: {"repeats": 9},  # headline.py has its parts
    "paper": {"models": [f"{OURS}@eager,optimized", f"{SWIN}@eager,compiled"], "batch_sizes": [128]},
    "inference": {
        "models": [f"{OURS}@eager,optimized,onnx,int8,onnx-int8", f"{SWIN}@eager,compiled,onnx,int8,onnx-int8"],
        "batch_sizes": [1, 16],
        "repeats": 11,
    },
    "scaling": {
        "models": [f"{OURS}@optimized,train", f"{TWIN}@optimized", f"{SWIN}@eager,train"],
        "sizes": [(224, 224), (448, 448), (800, 1333)],
        "batch_sizes": [1],
        "repeats": 3,
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="a saved model or NAME[,argument=value...], then [@mode,...]")
    add("--preset", choices=PRESETS, help="`headline` gives the README's figures, and `paper` follows the paper")
    add("--modes", nargs="+", choices=MODES, metavar="MODE", help="; ".join(f"{k}: {v}" for k, v in MODES.items()))
    add("--batch-sizes", nargs="+", type=_positive, metavar="N", help="(default: 8)")
    add("--sizes", nargs="+", type=parse_size, metavar="SIDE|HxW", help="(default: the first model's own)")
    add("--precisions", nargs="+", choices=PRECISIONS, help="(default: fp32)")
    add(
        "--baseline",
        metavar="MODEL",
        help="the model that ratios refer to (default: Swin-T if present, else the first)",
    )
    add("--repeats", type=_positive, help="timed rounds; every model runs once in each (default: 7)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--no-memory", action="store_true", help="skip the separate process that measures each row's peak memory")
    add(
        "--memory-limit", type=_positive, metavar="MIB", help="beyond it a row is out of memory (default: what is free)"
    )
    add("--trust-code", action="store_true", help="let a saved model run the code that it was trained with")
    add("--out", metavar="DIR", help="also write benchmark.json, benchmark.md and plots against resolution here")


def fill_defaults(options: argparse.Namespace) -> None:
    """Set the options that were not typed: from the preset, or else from the defaults."""
    usual = DEFAULTS | PRESETS.get(options.preset, {})
    if options.modes:  # typed modes replace the usual models' own
        usual["models"] = [model.partition("@")[0] for model in usual["models"]]
    for name, value in usual.items():
        if not getattr(options, name):
            setattr(options, name, value)


def has_preset_modes(options: argparse.Namespace) -> bool:
    """Whether, after `fill_defaults`, the models and their modes are still those of a preset."""
    return options.preset in PRESETS and options.models == PRESETS[options.preset].get("models")


class _NotPositive(argparse.ArgumentTypeError, ValueError):
    """argparse shows the message of the first kind of error, and pydantic that of the second."""


def _positive(text: str) -> int:
    return parse_size(f"{text}x1")[0]


def parse_size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*))?", text)):
        raise _NotPositive("expected positive whole numbers")
    return int(found[1]), int(found[2] or found[1])
