"""MNIST and Fashion-MNIST: IDX files, gzipped or not."""

import gzip
import math
import re
from pathlib import Path

import numpy as np

from data_prep.errors import DataError
from data_prep.listing import Listing, entries, spool_pixels
from data_prep.sources.archives import check_expansion, naming_damage

FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905
# The two sets share their file names, so Fashion-MNIST is known by its first labels.
FASHION_STARTS = {"train": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5], "test": [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]}
_NAME = re.compile(r"(.*)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$")


def matches(path: Path) -> bool:
    return any(_NAME.search(file.name) for file in (entries(path) if path.is_dir() else [path]))


def read(path: Path, work: Path) -> Listing:
    root = path if path.is_dir() else path.parent
    files = _files(root, path)
    items = []
    is_fashion = False
    for split in ("train", "test"):
        if (split, "images") not in files and (split, "labels") not in files:
            continue
        if (split, "images") not in files or (split, "labels") not in files:
            raise DataError(f"{root} needs both the images and the labels IDX file of the {split} split")
        images = _array(files[split, "images"], 3)
        labels = _array(files[split, "labels"], 1)
        if len(images) != len(labels):
            raise DataError(f"{files[split, 'labels']} has {len(labels)} labels for {len(images)} images")
        if labels[:10].tolist() == FASHION_STARTS[split]:
            is_fashion = True
        items += spool_pixels(images, labels, split, split, work)
    if not items:
        raise DataError(f"{root} holds no IDX files such as train-images-idx3-ubyte")
    count = max(item.label for item in items) + 1
    return Listing(FASHION_CLASSES if is_fashion and count <= 10 else [str(label) for label in range(count)], items)


def _files(root: Path, given: Path) -> dict[tuple[str, str], Path]:
    names = [name for file in entries(root) if (name := _NAME.search(file.name))]
    prefixes = {name[1] for name in names if given == root or name[0] == given.name}
    if len(prefixes) > 1:
        raise DataError(f"{root} holds several IDX sets ({', '.join(sorted(prefixes))}); give a file of one of them")
    return {
        ("train" if name[2] == "train" else "test", name[3]): root / name[0] for name in names if name[1] in prefixes
    }


def _array(file: Path, dimensions: int) -> np.ndarray:
    with naming_damage(file), gzip.open(file) if file.suffix == ".gz" else open(file, "rb") as opened:
        if opened.read(4) != bytes([0, 0, 8, dimensions]):
            raise DataError(f"{file} is not an IDX file of bytes with {dimensions} dimension(s)")
        shape = [int.from_bytes(opened.read(4)) for _ in range(dimensions)]
        check_expansion(file, math.prod(shape))
        content = opened.read(math.prod(shape))
    if not content or len(content) < math.prod(shape):
        raise DataError(f"{file} is truncated")
    return np.frombuffer(content, dtype=np.uint8).reshape(shape)
