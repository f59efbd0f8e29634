"""The Triton kernels. Importing one imports Triton, so only `launching` does it, at the first launch."""

import dataclasses

import triton

if triton.knobs.runtime.interpret:
    from triton.runtime.interpreter import interpreter_builder

    # The interpreter would spend nearly half its time on checks of integer overflow, and then ignore their results.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
