"""ImageNet-1k as the official tars, or with a flat validation folder (Kaggle's layout, or the tars unpacked).

Labels follow the sorted wnids, as timm's models expect. Plain wnid folders are ordinary class folders.
"""

import csv
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from data_prep.errors import DataError
from data_prep.listing import Item, Listing, file_item, files_under, subfolders
from data_prep.names import is_clutter, is_image_name
from data_prep.sources.archives import naming_damage, tar_members, unpack
from data_prep.text import filled_lines, read_text

TRAIN_TAR = "ILSVRC2012_img_train.tar"
VAL_TAR = "ILSVRC2012_img_val.tar"
DEVKIT = "ILSVRC2012_devkit_t12"
SOLUTION = "LOC_val_solution.csv"


def matches(path: Path) -> bool:
    if path.is_file():
        return path.name in (TRAIN_TAR, VAL_TAR)
    images = _image_root(path)
    is_packed = any(
        (path / tar).is_file() and not (path / name).is_dir() for tar, name in ((TRAIN_TAR, "train"), (VAL_TAR, "val"))
    )
    return is_packed or any(any(images.glob(pattern)) for pattern in ("val/ILSVRC2012_val_*", "train/n????????.tar"))


def read(path: Path, work: Path) -> Listing:
    root = path if path.is_dir() else path.parent
    images = _image_root(root)
    named = list(_training(root, images))
    if validation := list(_validation(root, images)):
        wnid_of = _validation_labels(root, images, work)
        if unlabelled := [item.name for item in validation if Path(item.name).stem not in wnid_of]:
            raise DataError(f"{len(unlabelled)} validation image(s) have no label, such as {unlabelled[0]}")
        named += [(wnid_of[Path(item.name).stem], item) for item in validation]
    if not named:
        raise DataError(f"{root} holds neither {TRAIN_TAR}, {VAL_TAR} nor ImageNet's train and val folders")
    classes = sorted({wnid for wnid, _ in named})
    labels = {wnid: label for label, wnid in enumerate(classes)}
    # Sorted, so that every layout of the same images gives the same shards.
    return Listing(classes, sorted(item._replace(label=labels[wnid]) for wnid, item in named))


def _image_root(root: Path) -> Path:
    return next((folder for folder in (root / "ILSVRC/Data/CLS-LOC", root / "Data/CLS-LOC") if folder.is_dir()), root)


def _training(root: Path, images: Path) -> Iterator[tuple[str, Item]]:
    if (images / "train").is_dir():
        for packed in sorted((images / "train").glob("n????????.tar")):
            if not packed.with_suffix("").is_dir():
                with naming_damage(packed), tarfile.open(packed, "r:") as tar:
                    yield from ((packed.stem, item) for item in _images_in(tar, packed, f"train/{packed.stem}", 0))
        for folder in subfolders(images / "train"):
            for file in filter(is_image_name, files_under(folder)):
                yield folder.name, file_item(file, f"train/{folder.name}/{Path(file).name}", 0, "train")
    elif (train_tar := root / TRAIN_TAR).is_file():
        with naming_damage(train_tar), tarfile.open(train_tar, "r:") as outer:
            for member in tar_members(outer, train_tar):
                if member.name.endswith(".tar"):  # one tar per class, read where it lies
                    wnid = Path(member.name).stem
                    with tarfile.open(fileobj=outer.extractfile(member), mode="r:") as inner:
                        for item in _images_in(inner, train_tar, f"train/{wnid}", member.offset_data):
                            yield wnid, item


def _validation(root: Path, images: Path) -> Iterator[Item]:
    if (images / "val").is_dir():
        for file in filter(is_image_name, files_under(images / "val")):
            yield file_item(file, f"val/{Path(file).name}", 0, "val")
    elif (root / VAL_TAR).is_file():
        with naming_damage(root / VAL_TAR), tarfile.open(root / VAL_TAR, "r:") as tar:
            yield from _images_in(tar, root / VAL_TAR, "val", 0)


def _images_in(tar: tarfile.TarFile, file: Path, folder: str, start: int) -> Iterator[Item]:
    for member in tar_members(tar, file):
        name = member.name.rsplit("/", 1)[-1]
        if member.isfile() and is_image_name(name) and not is_clutter(name):
            yield Item(f"{folder}/{name}", 0, folder.split("/")[0], str(file), start + member.offset_data, member.size)


def _validation_labels(root: Path, images: Path, work: Path) -> dict[str, str]:
    """Map each validation image's name, without its suffix, to its wnid."""
    is_kaggle = images.parts[-2:] == ("Data", "CLS-LOC")
    for folder in (root, *(images.parents[1:3] if is_kaggle else ())):
        if (folder / SOLUTION).is_file():
            rows = csv.reader(filled_lines(folder / SOLUTION))
            return {row[0]: row[1].split()[0] for row in rows if len(row) > 1 and row[1].strip()}
    if (root / DEVKIT).is_dir():
        return _from_devkit(root / DEVKIT)
    if (root / f"{DEVKIT}.tar.gz").is_file():
        return _from_devkit(unpack(root / f"{DEVKIT}.tar.gz", work).folder / DEVKIT)
    if is_kaggle and (annotations := images.parents[1] / "Annotations/CLS-LOC/val").is_dir():
        names = (
            (file.stem, re.search(r"<name>(n\d{8})</name>", read_text(file))) for file in annotations.glob("*.xml")
        )
        return {stem: found[1] for stem, found in names if found}
    raise DataError(f"the validation images need their labels: place {DEVKIT}.tar.gz or {SOLUTION} in {root}")


def _from_devkit(devkit: Path) -> dict[str, str]:
    """Read the validation labels from the devkit, which numbers the classes in an order of its own."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        synsets = loadmat(str(devkit / "data/meta.mat"), squeeze_me=True)["synsets"]
        wnids = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets}
        truth = filled_lines(devkit / "data/ILSVRC2012_validation_ground_truth.txt")
        return {f"ILSVRC2012_val_{number:08d}": wnids[int(label)] for number, label in enumerate(truth, 1)}
    except (OSError, ValueError, KeyError, MatReadError) as error:
        raise DataError(f"{DEVKIT} is damaged or incomplete: {error}") from error
