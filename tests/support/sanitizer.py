"""Watch the loads and stores of Triton's interpreter, for faults that its results would not show.

The interpreter runs one program after another, so a race leaves no trace, and a stray read usually finds something.
"""

import contextlib
import re
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from couplformer.backends.triton import launching


def kernel_names():
    """Every kernel that can be launched. Their helpers have no arguments that Triton must not specialise."""
    folder = Path(launching.__file__).with_name("kernels")
    pattern = r"@triton.jit\(do_not_specialize=.*\)\ndef (\w+)"
    return {f"{file.stem}.{name}" for file in folder.glob("*.py") for name in re.findall(pattern, file.read_text())}


class Findings:
    def __init__(self):
        self.kernels = set()  # that were launched
        self.faults = set()  # (kernel, what is wrong)


@contextlib.contextmanager
def sanitized():
    """Run the launches inside, and yield what is found in them."""
    from triton.runtime.interpreter import interpreter_builder as builder

    findings = Findings()
    reads, writes = [], []
    load, store = builder.create_masked_load, builder.create_masked_store

    def active(pointers, mask):
        return pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)

    def noting_load(pointers, mask, *others, **named):
        reads.append(active(pointers, mask))
        return load(pointers, mask, *others, **named)

    def noting_store(pointers, values, mask, *others, **named):
        writes.append(active(pointers, mask))
        return store(pointers, values, mask, *others, **named)

    def run(launch):
        reads.clear()
        writes.clear()
        launching.load(launch.kernel)[(launch.programs,)](*launch.arguments, **launch.constants)
        tensors = [_addresses(one) for one in launch.arguments if isinstance(one, torch.Tensor)]
        findings.kernels.add(launch.kernel)
        found = _faults(np.unique(np.concatenate(reads)), np.concatenate(writes), tensors)
        findings.faults |= {(launch.kernel, fault) for fault, is_there in found.items() if is_there}

    watching = mock.patch.multiple(builder, create_masked_load=noting_load, create_masked_store=noting_store)
    with watching, launching.diverted(run):
        yield findings


def _faults(read, written, tensors):
    allowed = np.concatenate(tensors)
    return {
        "reads outside its tensors": not np.isin(read, allowed).all(),
        "writes outside its tensors": not np.isin(written, allowed).all(),
        "writes a number twice": len(np.unique(written)) < len(written),
        "reads a number that it writes": np.isin(read, written).any(),
        "leaves a part of a result unwritten": any(0 < np.isin(own, written).sum() < len(own) for own in tensors),
    }


def _addresses(tensor):
    addresses = np.array(tensor.data_ptr())
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        addresses = addresses[..., None] + np.arange(length) * stride * tensor.element_size()
    return addresses.ravel()
