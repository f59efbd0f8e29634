"""CUDA graphs: record kernel launches once, and replay them with one call to the driver. `Replayer` is for inference.

`torch.compile`'s own CUDA graphs overwrite a result at the next call, and record anew for every size without limit.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from couplformer.models.layers import has_hooks
from couplformer.precision import product_dtype

MOST_RECORDINGS = 8  # each holds an input and an output; further kinds of input run without one
WARM_UP_CALLS = 2  # compiling, and the libraries' first allocations, must not be recorded
WAIT_WARNING = "called a synchronizing CUDA operation"
KNOWN_MODULES = ("couplformer.", "torch.nn.", "timm.", "torchvision.ops.")  # whose layers decide nothing on the host

no_waits = threading.Lock()  # a thread that will wait for the device takes this, so as not to disturb a recording


def is_recordable(model: nn.Module) -> bool:
    """Whether each call launches the same kernels. A replay runs no Python, so it would skip a user's code or hook."""
    return all(type(part).__module__.startswith(KNOWN_MODULES) and not has_hooks(part) for part in model.modules())


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Work on `stream`, after what the current stream has been given and before what it is given next."""
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)


@contextlib.contextmanager
def noting_waits() -> Iterator[list[str]]:
    """Yield a list, which at the end has the file and line of each call that waited for the device.

    Such a call cannot be recorded, and the attempt may leave PyTorch's allocator and generator unusable.
    """
    waits: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with no_waits, warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits += [f"{one.filename}:{one.lineno}" for one in caught or () if str(one.message).startswith(WAIT_WARNING)]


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
            with on_stream(stream):
                for _ in range(WARM_UP_CALLS):
                    self.forward(images)
            graph = torch.cuda.CUDAGraph()
            pool = next((recording.graph.pool() for recording in self.recordings.values()), None)
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = self.forward(images)
        return _Recording(graph, images, result)
