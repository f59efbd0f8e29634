"""The Triton kernels. Importing one imports Triton, so only `launching` does it, at the first launch."""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl

if triton.knobs.runtime.interpret:
    from triton.runtime.interpreter import interpreter_builder

    # The interpreter would spend nearly half its time on checks of integer overflow, and then ignore their results.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    # It also cuts float32 off to make bf16, where a GPU rounds. Errors would then add up, and not cancel.
    def _rounding_cast(source: Any, target: Any, cast: Any = interpreter_builder.cast_impl) -> Any:
        if source.dtype.scalar != tl.float32 or target.scalar != tl.bfloat16:
            return cast(source, target)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return type(source)(rounded.numpy(), tl.bfloat16)

    interpreter_builder.cast_impl = _rounding_cast
