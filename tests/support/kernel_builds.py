"""Compile every kernel that some models launch, for a card that is not here, and print what each one uses.

`python kernel_builds.py 90` prints JSON, and `--wider` takes every model in every type. It is a program of its own
because Triton cannot compile in a process that has imported it as an interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import timm
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import couplformer  # noqa: F401
from couplformer.backends.triton import launching
from couplformer.benchmark.launches import inference_work, training_work

EVERY_OPTION = {"offset_bias": 7, "attn_drop_rate": 0.1, "drop_path_rate": 0.1}
# The model, its arguments, the batch's shape, whether it is padded, and the type of the products.
CASES = [
    ("couplformer_tiny", {}, (128, 3, 224, 224), False, torch.bfloat16),
    ("couplformer_tiny", EVERY_OPTION, (2, 3, 800, 1333), True, torch.bfloat16),
    *(("couplformer_cifar", {}, (128, 3, 32, 32), False, dtype) for dtype in (torch.float16, torch.float32)),
    ("couplformer_tiny", {"depths": [1], "heads": [3]}, (2, 3, 800, 1333), True, torch.float32),
    ("couplformer_cifar", {"merge": "concat"}, (128, 3, 32, 32), False, torch.bfloat16),
    ("couplformer_tiny", {"merge": "mean", "depths": [1], "heads": [3]}, (2, 3, 800, 1333), True, torch.bfloat16),
    ("couplformer_cifar", {"merge": "mean"}, (128, 3, 32, 32), False, torch.bfloat16),
    ("couplformer_cifar", {"attention": "full", "offset_bias": 7}, (2, 3, 200, 333), True, torch.bfloat16),
]
WIDER_CASES = [
    (name, arguments, shape, padded, dtype)
    for name, shape in [("couplformer_cifar", (128, 3, 32, 32)), *(case[::2][:2] for case in CASES[:2])]
    for arguments, padded in [
        ({}, False),
        ({"merge": "mean"}, False),
        (EVERY_OPTION | {"merge": "mean"}, True),
        (EVERY_OPTION | {"merge": "concat", "value_conv": 5}, True),
        ({"attention": "full", "offset_bias": 7}, True),
    ]
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
]


@dataclass
class Pointer:
    """All that Triton asks of a tensor. An allocation is aligned, so a view is as aligned as its offset."""

    dtype: torch.dtype
    offset: int

    def data_ptr(self):
        return self.offset


def launches(cases):
    for name, arguments, shape, padded, dtype in cases:
        with torch.device("meta"):
            model = timm.create_model(name, **arguments)
        for stage in model.stages:
            del stage.blocks[2:]  # the others launch the same kernels
        model.set_implementation("triton")
        yield from training_work(model, shape, dtype, padded).triton_launches
        if not padded:
            yield from inference_work(model.eval(), shape, dtype).triton_launches


def source_of(launch, target):
    """Specialise the kernel on its arguments, as Triton does at a launch."""
    kernel = launching.load(launch.kernel)
    backend = make_backend(target)
    arguments = [
        Pointer(one.dtype, one.storage_offset() * one.element_size()) if isinstance(one, torch.Tensor) else one
        for one in launch.arguments
    ]
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **launch.constants)
    options, signature, constants, attributes = kernel._pack_args(backend, launch.constants, *bound)
    return ASTSource(kernel, signature, constants, attributes), options.__dict__


def usage(launch, compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    found = {name: int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    ptx = compiled.asm["ptx"]
    return {
        "kernel": launch.kernel,
        "constants": launch.constants,
        "dtype": str(next(one.dtype for one in launch.arguments if isinstance(one, torch.Tensor))),
        "registers": found["REG"],
        "spilled": found["STACK"] + found["LOCAL"],
        "shared": compiled.metadata.shared,
        "tensor_core_inputs": sorted(set(re.findall(r"mma[.\w]*\.f32\.(bf16|f16|tf32)\.", ptx))),
        "float32_products": re.findall(r"tt\.dot (.*?) : tensor<\w+xf32>", compiled.asm["ttir"]),
        "atomics": len(re.findall(r"^\s*(?:@\S+ )?(?:atom|red)\.", ptx, re.MULTILINE)),
    }


def main(capability, cases):
    target = GPUTarget("cuda", capability, 32)
    builds = {}
    for launch in launches(cases):
        source, options = source_of(launch, target)
        key = source.hash(), options["num_warps"], options["num_stages"]
        if key not in builds:
            builds[key] = usage(launch, triton.compile(source, target, options))
    return list(builds.values())


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]), WIDER_CASES if "--wider" in sys.argv else CASES)))
