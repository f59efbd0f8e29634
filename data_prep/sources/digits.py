"""The 1,797 handwritten digits that scikit-learn bundles (Alpaydin and Kaynak)."""

from pathlib import Path

import numpy as np

from data_prep.holdout import choose_holdout
from data_prep.listing import Listing, spool_pixels

TEST_SHARE = 0.2
WHITE = 16


def read(work: Path) -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    items = spool_pixels(np.rint(digits.images * (255 / WHITE)), digits.target, "digits", "train", work)
    held = choose_holdout(digits.target, [None] * len(items), TEST_SHARE, seed=0)
    items = [item._replace(split="test") if is_held else item for item, is_held in zip(items, held, strict=True)]
    return Listing([str(digit) for digit in range(10)], items, layout="digits")
