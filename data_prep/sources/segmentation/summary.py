"""The listing of a segmentation source, from its classes and the pixels that each value has."""

from collections import Counter
from collections.abc import Iterator

from data_prep.errors import DataError
from data_prep.labels import MASK_LABELS, MaskReading
from data_prep.listing import Item, Listing, MaskValues
from data_prep.mask_files import MOST_CLASSES, UNLABELLED
from data_prep.names import look_alike_warnings, some_of
from data_prep.sources.tables.text import plain

_NOT_A_CLASS = ("void", "unlabeled", "unlabelled", "ignore", "ignored")
MUCH_UNLABELLED = 0.3


class PixelCounts:
    """The pixels of each stored value."""

    def __init__(self) -> None:
        self.in_all = Counter[int]()
        self.in_training = Counter[int]()

    def add(self, value: int, count: int, split: str | None) -> None:
        self.in_all[value] += count
        if split in ("train", None):
            self.in_training[value] += count


def refuse_too_many(count: int, where: str) -> None:
    if count > MOST_CLASSES:
        raise DataError(f"{where} has {count} classes or more; segmentation takes at most {MOST_CLASSES}")


def listing_of(
    items: list[Item], names: dict[int, str], pixels: PixelCounts, reading: MaskReading | None = None
) -> Listing:
    """`names` gives each class by its stored value, in rising order."""
    uses = Counter(names.values())
    classes = [name if uses[name] == 1 else f"{name} ({value})" for value, name in names.items()]
    counted = pixels.in_training or pixels.in_all
    white_is_a_class = reading is not None and any(str(UNLABELLED) in keys for keys in reading["keys"])
    return Listing(
        classes,
        items,
        warnings=[*look_alike_warnings(classes), *_warnings(names, pixels)],
        codec=MASK_LABELS,
        mask_values=MaskValues(list(names), pixels.in_all[UNLABELLED] > 0 and not white_is_a_class, reading),
        class_shares=[counted[value] / counted.total() for value in names],
    )


def _warnings(names: dict[int, str], pixels: PixelCounts) -> Iterator[str]:
    if len(pixels.in_all) == 1:
        yield "Every pixel of every mask has the same value"
    for value, name in names.items():
        if plain(name) in _NOT_A_CLASS and pixels.in_all[value]:
            yield f"The value {value} is called {name!r}; to neither learn nor score it, set data.ignore={value}"
    unseen = [name for value, name in names.items() if not pixels.in_training[value]]
    if unseen and pixels.in_training:
        yield f"{len(unseen)} class(es) are in no training mask: {some_of(unseen)}"
    share = pixels.in_all[UNLABELLED] / pixels.in_all.total()
    if share > MUCH_UNLABELLED:
        yield f"{share:.0%} of the masks' pixels are {UNLABELLED}, which counts as unlabelled and not as a class"
