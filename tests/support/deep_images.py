"""A small prepared set of 12-bit images."""

import numpy as np
import tifffile

from data_prep.preparation import prepare


def deep_set(root, channels, dtype="uint16"):
    """Write 12-bit TIFFs under `root/source`, and prepare them as `root/set`."""
    random = np.random.default_rng(0)
    for number in range(12):
        folder = root / "source" / ("train" if number < 8 else "val") / ("blue", "red")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        bands = random.integers(4096, size=(16, 16, channels)).astype(dtype).squeeze()
        tifffile.imwrite(folder / f"{number}.tif", bands, photometric="rgb" if channels == 3 else "minisblack")
    prepare(root / "source", root / "set")
    return root / "set"
