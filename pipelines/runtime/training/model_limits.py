"""Limits on a recipe's model. A slip of the finger would otherwise fill the memory, or build layers for hours."""

from typing import Any

import torch

from couplformer import user_code
from couplformer.models import factory
from pipelines.runtime.errors import UsageError

LARGEST_ARGUMENT = 65_536
MOST_STAGES = 16
MOST_BLOCKS = 512
MOST_PARAMETERS = 4_000_000_000
COUNTS_OF_BLOCKS = ("depth", "depths", "layers")  # timm's usual names


def check_model_size(name: str, arguments: dict[str, Any]) -> None:
    """Refuse a model past the limits, without allocating it. A user's own has no limits."""
    if user_code.name_of(name):
        return
    for key, value in arguments.items():
        numbers = [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, int | float)]
        if key in COUNTS_OF_BLOCKS and (len(numbers) > MOST_STAGES or sum(numbers) > MOST_BLOCKS):
            raise UsageError(f"model.{key} is past the limit of {MOST_BLOCKS} blocks in {MOST_STAGES} stages")
        if key != "num_classes" and any(abs(number) > LARGEST_ARGUMENT for number in numbers):
            raise UsageError(f"model.{key}={value} is past the limit of {LARGEST_ARGUMENT:,}")
    if not arguments or user_code.name_of(arguments.get("attention")):
        return
    try:
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in factory.create(name, arguments).parameters())
    except RuntimeError:  # some of timm's models read values while they are built
        return
    if count > MOST_PARAMETERS:
        raise UsageError(f"this {name} would have {count:,} parameters; the limit is {MOST_PARAMETERS:,}")
