"""Small sets for segmentation (red and green rectangles on blue) and for several labels."""

import numpy as np
from PIL import Image

PAINT = np.array([(30, 30, 200), (200, 30, 30), (30, 200, 30)])


def scene(seed, size=(48, 40)):
    """Return an image and its mask of 0, 1 and 2."""
    random = np.random.default_rng(seed)
    mask = np.zeros(size[::-1], dtype=np.uint8)
    for value in (1, 2):
        top, left = (random.integers(side // 2) for side in mask.shape)
        mask[top : top + size[1] // 2, left : left + size[0] // 2] = value
    return (PAINT[mask] + random.integers(-25, 25, (*mask.shape, 3))).astype(np.uint8), mask


def mask_folders(root, counts=(("train", 16), ("val", 5)), values=(0, 1, 2), void=255):
    """Each mask's first row is `void`. The images differ in size."""
    for split, count in counts:
        for folder in ("images", "masks"):
            (root / split / folder).mkdir(parents=True)
        for number in range(count):
            image, mask = scene([len(split), number], (48 + number, 40))
            mask = np.array(values, dtype=np.uint8)[mask]
            mask[0] = void
            Image.fromarray(image).save(root / split / "images" / f"{number}.png")
            Image.fromarray(mask).save(root / split / "masks" / f"{number}.png")
    return root


def label_table(root):
    """Write images whose bright channels are their labels, and their table. Every ninth image has a wrong label."""
    random = np.random.default_rng(0)
    lines = ["image,split,red,green,blue"]
    for number in range(88):
        flags = np.array([number >> bit & 1 for bit in range(3)])
        pixels = 60 + 120 * flags + random.integers(-40, 40, (16, 16, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{number}.png")
        flags[number % 2] ^= number % 9 == 0
        lines.append(f"{number}.png,{'train' if number < 64 else 'val'},{','.join(map(str, flags))}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"
