"""The resize kernel, against Pillow."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from model_pairs import needs_kernels
from PIL import Image

from couplformer.backends.cpu import library
from couplformer.backends.cpu.resize import FILTERS, resize_and_crop

pytestmark = needs_kernels
SIZES = st.tuples(st.integers(1, 120), st.integers(1, 120))


def noise(width, height):
    """Black and white among the greys make the bicubic filter overshoot."""
    return Image.fromarray(np.random.default_rng(0).integers(-99, 355, (height, width, 3)).clip(0, 255).astype("u1"))


@settings(max_examples=300)
@given(SIZES, SIZES, st.sampled_from([*FILTERS, Image.Resampling.LANCZOS]), st.integers(-1, 20))
@example((500, 375), (330, 248), Image.Resampling.BICUBIC, 12)
@example((1201, 1799), (256, 383), Image.Resampling.BILINEAR, 16)
def test_it_gives_pillows_pixels(old, new, resampling, margin):
    assert library.available()
    picture = noise(*old)
    box = min(margin, new[0] - 1), min(margin, new[1] - 1), new[0], max(min(margin + 1, new[1]), new[1] - margin)
    assert resize_and_crop(picture, new, resampling, box) == picture.resize(new, resampling).crop(box)


def test_a_photograph_does_not_go_through_pillows_resize(monkeypatch):
    assert library.available()
    monkeypatch.delattr(Image.Image, "resize")
    assert resize_and_crop(noise(375, 500), (248, 330), Image.Resampling.BICUBIC, (12, 53, 236, 277)).size == (224, 224)
