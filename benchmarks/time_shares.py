"""Where Couplformer-T and Swin-T spend their time, in ONNX Runtime and in a training step.

    python benchmarks/time_shares.py

Both models have the same linear layers. So their products bound Couplformer-T's lead, however cheap its attention is.
"""

import collections
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import onnxruntime
import torch

from couplformer import onnx_export
from couplformer.backends.cpu import library, operators
from couplformer.benchmark.arguments import OURS, SWIN
from couplformer.benchmark.cases import Case, Subject, exported_file

ROUNDS = 9
KINDS = {"MatMul": "products", "Gemm": "products", "Quantize": "products", "Gelu": "GELU", "Norm": "norms"}
KINDS |= dict.fromkeys(("Transpose", "Split", "Pad", "Slice", "Concat"), "copies")


def case_of(model: str, mode: str, batch: int = 1, side: int = 224) -> Case:
    return Case(Subject.parse(model, [mode]), mode, (side, side), batch, "fp32", torch.device("cpu"))


def runtime_profile(case: Case, scratch: Path) -> dict[str, float]:
    """Milliseconds by kind of operator, from the runtime's own profiler. Each operator counts with its median."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_profiling = True
    options.profile_file_prefix = str(scratch / "profile")
    session = onnxruntime.InferenceSession(exported_file(case, scratch), options)
    for _ in range(3 * ROUNDS):
        session.run(None, {onnx_export.INPUT: case.images().numpy()})
    by_node = collections.defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["cat"] == "Node":
            by_node[event["args"]["op_name"], event["name"]].append(event["dur"] / 1000)
    totals: dict[str, float] = dict.fromkeys([*KINDS.values(), "the rest"], 0)
    for (operator, _), times in by_node.items():
        kind = next((kind for part, kind in KINDS.items() if part in operator), "the rest")
        totals[kind] += statistics.median(times)
    return totals


def training_profile(batch: int, side: int, scratch: Path) -> dict[str, float]:
    """Milliseconds of both models' steps, and of our product kernels, which run where AVX-512 is missing."""
    ours, swin = (case_of(model, "train", batch, side).prepare(scratch) for model in (OURS, SWIN))
    products: list[float] = []

    def timed_call(name: str, *arguments: Any) -> None:
        spent = milliseconds(lambda: library.call(name, *arguments))
        products[-1] += spent if name in ("changing_linear", "parameter_gradients") else 0

    steps = []
    with mock.patch.object(operators, "call", timed_call):
        for _ in range(ROUNDS):
            products.append(0.0)
            steps.append((milliseconds(ours), milliseconds(swin)))
    own, theirs = map(statistics.median, zip(*steps, strict=True))
    return {"our products": statistics.median(products), "our step": own, "Swin-T's step": theirs}


def milliseconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - started)


def show(title: str, times: dict[str, float]) -> None:
    print(f"{title}: {', '.join(f'{name} {ms:.1f} ms' for name, ms in times.items())}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for mode in ("onnx", "onnx-int8"):
            for model in (OURS, SWIN):
                show(f"{model}, {mode}", runtime_profile(case_of(model, mode), Path(scratch)))
        for batch, side in ((1, 224), (1, 448), (8, 224)):
            show(f"training, batch {batch} at {side} px", training_profile(batch, side, Path(scratch)))


if __name__ == "__main__":
    main()
