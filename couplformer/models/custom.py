"""A researcher's own attention, named as `package.module:Class`. docs/guides/attention.md gives the contract."""

import importlib
import re
from typing import Any

from torch import nn

from couplformer.errors import CouplformerError

BUILT_IN = ("coupled", "full")


def names_code(attention: Any) -> bool:
    """Whether `attention` is a class of the user's. A list, with one kind for each stage, never holds one."""
    return attention is not None and not isinstance(attention, list | tuple) and attention not in BUILT_IN


def attention_class(name: Any) -> type[nn.Module]:
    if not isinstance(name, str) or not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        raise CouplformerError(f"attention must be coupled, full or package.module:Class, not {name!r}")
    module, _, attribute = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise CouplformerError(f"cannot import the attention {name}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise CouplformerError(f"{name} is not a torch.nn.Module class")
    return found
