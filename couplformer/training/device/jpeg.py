"""Which files the device decodes, and decoding them: with nvJPEG on a GPU, and with libjpeg on a CPU."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torchvision
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor

from couplformer.hardware import is_out_of_memory
from couplformer.preprocessing import Picture

LARGEST_SIDE = 2048  # so that a batch of decoded files takes at most 12 MiB an image on the device
LARGEST_SHRINKING = 16  # CUDA's antialiased resize keeps a whole filter in shared memory
# How often the luma is sampled across and down for each sample of the chroma: 4:4:4, 4:2:2, 4:4:0 and 4:2:0.
USUAL_SAMPLING = {(1, 1), (2, 1), (1, 2), (2, 2)}
# By compute capability: A100 and A30, H100 and H200, B200 and B300. Other cards decode with the host's help.
HARDWARE_DECODERS = {(8, 0), (9, 0), (10, 0), (10, 3)}

warnings.filterwarnings("ignore", "The image decoding and encoding capabilities of TorchVision", DeprecationWarning)


@dataclass(frozen=True)
class Jpeg:
    data: bytes
    size: tuple[int, int]  # width, height


@dataclass(frozen=True)
class KeepingJpegs:
    """A decoder that leaves ordinary JPEGs encoded, and gives every other file to `decode`."""

    decode: Callable[[bytes], Picture]
    image_size: tuple[int, int]

    def __call__(self, data: bytes) -> Jpeg | Picture:
        size = _size_if_ordinary(data)
        if size and max(size) <= min(LARGEST_SIDE, LARGEST_SHRINKING * min(self.image_size)):
            return Jpeg(data, size)
        return self.decode(data)


def _size_if_ordinary(data: bytes) -> tuple[int, int] | None:
    """Read a file's header. nvJPEG ignores EXIF's rotation, gets CMYK wrong and decodes progressive files slowly."""
    try:
        header = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        has_metadata = "exif" in header.info or "xmp" in header.info
        is_turned = has_metadata and header.getexif().get(ExifTags.Base.Orientation, 1) != 1
    except Exception:  # no JPEG, or one with odd metadata: Pillow raises many types
        return None
    luma, *chroma = [(across, down) for _, across, down, _ in header.layer]
    is_ycbcr = chroma == [(1, 1)] * 2 and luma in USUAL_SAMPLING and header.info.get("adobe_transform", 1) == 1
    if is_turned or "progressive" in header.info or not (is_ycbcr or header.mode == "L"):
        return None
    return header.size


def decodes_quickly(device: torch.device) -> bool:
    """Whether the card has a JPEG decoder in hardware, and this torchvision still reaches it."""
    has_decoder = device.type == "cuda" and torch.cuda.get_device_capability(device) in HARDWARE_DECODERS
    return has_decoder and hasattr(torchvision.io, "decode_jpeg")


def decode_all(files: list[Tensor], device: torch.device) -> list[Tensor]:
    """Decode JPEGs, given as bytes on the host, to uint8 (3, H, W) images on `device`."""
    try:
        return torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, device)
    except (RuntimeError, AttributeError) as error:  # the latter from a torchvision that has dropped its decoders
        if is_out_of_memory(error):
            raise
        # One odd file fails its whole batch. Pillow has read each of them once already, in `prepare`.
        warnings.warn(f"decoding a batch with Pillow, which is slow, since torchvision failed: {error}", stacklevel=1)
        pictures = (Image.open(io.BytesIO(file.numpy().tobytes())).convert("RGB") for file in files)
        return [torch.from_numpy(np.array(picture)).permute(2, 0, 1).to(device) for picture in pictures]
