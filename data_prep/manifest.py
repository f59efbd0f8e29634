"""The manifest of a prepared set, and the names of its files."""

from dataclasses import asdict, dataclass
from typing import Any

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.holdout import CONTENT, SIBLINGS, STRATIFIED, Draw
from data_prep.labels import LabelCodec, MaskReading, codec_for

FORMAT = "couplformer-shards"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
INDEX = "index.parquet"
WORK = ".preparing"
REPLACEMENT = ".replacement"
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Manifest:
    task: str
    classes: list[str]
    splits: dict[str, int]
    skipped: int
    holdout: bool  # whether `val` was taken from `train` by `prepare`
    mean: list[float]
    std: list[float]
    fingerprint: str  # of the classes and of every sample's split, label and bytes
    plan: str  # of the source's listing and the options, to recognise a repeated `prepare`
    index_sha256: str
    shards: dict[str, int]  # a name beside the manifest, or a foreign shard's full path or URI -> its length
    category_ids: list[int] | None = None  # the source's own number for each label, or its value in the masks
    masks: bool = False
    dropped_boxes: int = 0
    pixel_range: list[float] | None = None  # the values of deep images that became black and white
    # For several labels, the share of training images that have each. For masks, the share of their pixels.
    class_shares: list[float] | None = None
    has_255: bool = False  # whether that value, which is not among the classes, occurs in the masks
    depth: str | None = None  # the kind of values in a set that is kept at full depth, which has a `mean` per channel
    draw: Draw = SIBLINGS  # how hold-outs from this set are drawn
    mask_reading: MaskReading | None = None
    replaces: list[str] | None = None  # while the set's files are still in `REPLACEMENT`, the shards of the old set

    @property
    def own_shards(self) -> list[str]:
        return [name for name in self.shards if "/" not in name]

    def files_in(self, folder: Location) -> Location:
        """Return the folder that holds the index and the set's own shards."""
        return folder if self.replaces is None else folder / REPLACEMENT

    @property
    def codec(self) -> LabelCodec:
        return codec_for(self.task)

    def summary(self) -> dict[str, object]:
        """Return what `prepare --json` prints."""
        keys = ["task", "classes", "splits", "skipped", "fingerprint", *self.codec.summary_keys]
        full_depth = {"depth": self.depth, "channels": len(self.mean)} if self.depth else {}
        return {key: getattr(self, key) for key in keys} | full_depth

    def write(self, folder: Location) -> None:
        (folder / MANIFEST).write_json({"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        try:
            stored = (folder / MANIFEST).read_json()
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(f"{folder} is not a prepared data set: it has no {MANIFEST}") from None
        if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
            raise DataError(f"{folder / MANIFEST} was not written by `couplformer prepare`")
        if (version := stored.pop("format_version", None)) not in range(1, FORMAT_VERSION + 1):
            raise DataError(f"{folder} has shard format {version}; this version reads {FORMAT_VERSION}. Upgrade it.")
        try:
            return cls(**_upgraded(stored))
        except (TypeError, KeyError) as error:
            raise DataError(f"{folder / MANIFEST} is damaged: {error}") from error


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Complete a manifest of version 0.1.0 or 0.2.0, which left the stratified draw unnamed."""
    has_own_val = "val" in stored["splits"] and not stored["holdout"]
    return {"draw": CONTENT if has_own_val else STRATIFIED} | stored


def is_prepared(folder: Location) -> bool:
    """Tell whether the folder has our manifest. Other tools also write files of that name."""
    return (folder / MANIFEST).is_file() and FORMAT.encode() in (folder / MANIFEST).read()


def is_output(folder: Location) -> bool:
    """Tell whether `prepare` has written here, to the end or not."""
    return is_prepared(folder) or (folder.is_local and (folder.path / WORK).is_dir())
