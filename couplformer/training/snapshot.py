"""A copy of a training state, laid out as a safetensors file, so that writing it needs no further copy.

`safetensors.torch.save` copies the tensors twice more, and no other thread runs meanwhile. Called in the
background, it would stop training all the same.
"""

import json
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
SPARE_BYTES = 1 << 20  # for the header


@dataclass(frozen=True)
class Snapshot:
    """It holds until its buffer takes the next one."""

    content: Tensor
    tensors: dict[str, Tensor]  # views of `content`
    copied: torch.cuda.Event | None

    def file(self) -> memoryview:
        """Wait for the copy from a GPU to arrive, and return the file's bytes."""
        if self.copied is not None:
            self.copied.synchronize()
        return self.content.numpy().data


class SnapshotBuffer:
    """Host memory that is used again for each snapshot, since new memory costs more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.memory = torch.empty(0, dtype=torch.uint8)

    def take(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> Snapshot:
        """Copy the tensors. On a GPU the copy only joins the queue, ahead of the step that will change them."""
        # With the widest types first, every tensor starts at a multiple of its own width.
        names = sorted(tensors, key=lambda name: -tensors[name].element_size())
        entries = {}
        spans = {}
        size = 0
        for name in names:
            tensor = tensors[name]
            spans[name] = size, size + tensor.nbytes
            entries[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": spans[name]}
            size += tensor.nbytes
        header = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header

        self.reserve(len(header) + size)
        content = self.memory[: len(header) + size]
        content.numpy()[: len(header)] = np.frombuffer(header, np.uint8)
        body = content[len(header) :]
        on_gpu = self.device.type == "cuda"
        views = {}
        for name, (start, stop) in spans.items():
            tensor = tensors[name].detach()
            views[name] = body[start:stop].view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=on_gpu)
        return Snapshot(content, views, torch.cuda.current_stream(self.device).record_event() if on_gpu else None)

    def reserve(self, size: int) -> None:
        """Have memory ready for `size` bytes of tensors. Another thread may call this, ahead of the first snapshot."""
        if len(self.memory) >= size:
            return
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # or a new thread would open the first GPU too
                self.memory = torch.empty(size + SPARE_BYTES, dtype=torch.uint8, pin_memory=True)
        else:  # the system hands out a page only when it is first written
            self.memory = torch.from_numpy(np.ones(size + SPARE_BYTES, np.uint8))
