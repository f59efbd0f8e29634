"""The warnings that every reader shares: about a source's classes, and about the files that were not used."""

from collections.abc import Iterator

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.labels import CLASS_LABELS, MULTI_LABELS
from data_prep.listing import Listing
from data_prep.names import look_alike_warnings, printable, stem_of, suffix_of
from data_prep.sources import archives, class_lists, label_files
from data_prep.sources.survey import Survey
from data_prep.text import SAVE_AS_UTF_8, decode

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xml", ".json", ".yaml", ".yml", ".names", ".labels")


def about_classes(listing: Listing) -> Iterator[str]:
    classes = listing.classes
    yield from look_alike_warnings(classes)
    if listing.codec is CLASS_LABELS and len(classes) == 1 and listing.layout != "unlabelled":
        yield f"There is only one class, {classes[0]!r}"
    if listing.codec is CLASS_LABELS:
        trained = {item.label for item in listing.items if item.split in (None, "train")}
    else:
        trained = {label for label, share in enumerate(listing.class_shares or []) if share}
    is_per_image = listing.codec in (CLASS_LABELS, MULTI_LABELS)
    if is_per_image and trained and (unseen := [name for label, name in enumerate(classes) if label not in trained]):
        yield f"{len(unseen)} class(es) have no training images, such as {unseen[0]}"


def check_encodings(listing: Listing) -> None:
    """Refuse a file that is not UTF-8, if that garbles a class or the name of an image."""
    not_found = [stem_of(part) for item in listing.items if not item.size for part in item.name.split("/")]
    names = [name for name in dict.fromkeys([*listing.classes, *not_found]) if not name.isascii()]
    files = sorted(file for file in listing.explained if names and suffix_of(file) in _TEXT_SUFFIXES)
    for file in filter(Location.is_file, map(Location, files)):
        if garbled := next(filter(decode(file.read()).garbles, names), None):
            raise DataError(f"{printable(file.uri)}, which seems to name {garbled!r}, {SAVE_AS_UTF_8}")


def about_leftovers(survey: Survey, listing: Listing) -> Iterator[str]:
    used = listing.explained | {item.path for item in listing.items}
    if images := [image for folder in survey.root.walk() for image in folder.images if image not in used]:
        yield f"Left out {survey.counted(images, 'image(s) that have no label')}"
    for found in label_files.find(survey.root, used):
        yield f"Did not use {survey.counted(found.files, found.kind)}"
    for listed in class_lists.among([file for file in survey.root.all_others if file not in used]):
        if not set(listing.classes) <= {entry.name for entry in listed.entries}:
            yield f"Did not use the class names in {survey.name_of(listed.file)}"
    packed = [file for file in survey.root.all_others if file.lower().endswith(archives.SUFFIXES) and file not in used]
    if packed and listing.layout not in ("cifar", "idx", "webdataset", "parquet", "unlabelled"):
        yield f"Did not unpack {survey.counted(packed, 'archive(s)')}"
    if survey.unfollowed_links:
        links = survey.counted(survey.unfollowed_links, "link(s)")
        yield f"Did not follow {links}: each leads upwards, or to a folder that is read under another name"
    if survey.denied:
        yield f"Had no permission to open {survey.counted([error.filename for error in survey.denied], 'folder(s)')}"
