"""Record a model's kernel launches once for each kind of input, and replay them with one call to the driver.

`torch.compile`'s own CUDA graphs overwrite a result at the next call, and record anew for every size without limit.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from couplformer.precision import product_dtype

MOST_RECORDINGS = 8  # each holds an input and an output; further kinds of input run without one
WARM_UP_CALLS = 2  # compiling, and the libraries' first allocations, must not be recorded


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    images: Tensor
    result: Tensor


class Replayer:
    """Calls `forward`, which must not wait for the device. Several threads and streams may share it."""

    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        self.forward = forward
        self.recordings: dict[tuple[object, ...], _Recording] = {}
        self.lock = threading.Lock()
        self.last_replay: torch.cuda.Event | None = None
        # One for all recordings, since PyTorch reuses a pool's memory only on the stream that freed it.
        self.stream: torch.cuda.Stream | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Replayer, (self.forward,)  # a copy makes recordings of its own

    def __call__(self, images: Tensor) -> Tensor:
        tf32 = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        kind = images.shape, images.dtype, images.device, product_dtype(images), tf32
        with self.lock, torch.cuda.device(images.device):
            is_full = kind not in self.recordings and len(self.recordings) == MOST_RECORDINGS
            if is_full or torch.cuda.is_current_stream_capturing():
                return self.forward(images)
            if self.last_replay is not None:  # the recordings share their memory, so they take turns
                self.last_replay.wait()
            if kind not in self.recordings:
                self.recordings[kind] = self._record(images)
            recording = self.recordings[kind]
            recording.images.copy_(images)
            recording.graph.replay()
            result = recording.result.clone()
            self.last_replay = torch.cuda.current_stream().record_event()
            return result

    def _record(self, example: Tensor) -> _Recording:
        # Made in inference mode, the recording's input could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad():
            images = example.clone()
            stream = self.stream = self.stream or torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP_CALLS):
                    self.forward(images)
            graph = torch.cuda.CUDAGraph()
            pool = next((recording.graph.pool() for recording in self.recordings.values()), None)
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = self.forward(images)
        return _Recording(graph, images, result)
