"""Command-line arguments that several commands take."""

import argparse
import os

from pipelines.runtime.errors import UsageError

BATCH_SIZE = 64


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run or model folder, runs:/ID, or a pretrained timm name")
    parser.add_argument(
        "--trust-code", action="store_true", help="let the model import the attention class that it names"
    )
    add_storage(parser)
    add_mlflow_uri(parser)


def add_mlflow_uri(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mlflow-uri",
        metavar="URI",
        help="MLflow's server or database (default: a run folder's own, else $MLFLOW_TRACKING_URI, else the storage's)",
    )


def add_storage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--storage", help="where runs are kept (default: $COUPLFORMER_STORAGE, else ./runs)")


def add_inference(parser: argparse.ArgumentParser, batch_size: int = BATCH_SIZE) -> None:
    parser.add_argument(
        "--batch-size", type=positive, default=batch_size, help="images at a time (default: %(default)s)"
    )
    add_device(parser)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:N or mps (default: a CUDA GPU if there is one)"
    )


def check_out(out: str | None, suffix: str, flag: str = "--out") -> None:
    """Refuse an output without the suffix: writing it might overwrite an image or a model."""
    if out and (not out.lower().endswith(suffix) or os.path.isdir(out)):
        raise UsageError(f"{flag} must name a {suffix} file, not {out}")
