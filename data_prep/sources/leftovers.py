"""Warnings about the files of a source that its reader has not explained."""

from collections.abc import Iterator

from data_prep.listing import Listing
from data_prep.sources import archives, label_files
from data_prep.sources.survey import Survey


def warnings(survey: Survey, listing: Listing) -> Iterator[str]:
    def counted(paths: list[str], what: str) -> str:
        return f"{len(paths)} {what}, such as {survey.name_of(paths[0])}"

    used = listing.explained | {item.path for item in listing.items}
    if images := [image for folder in survey.root.walk() for image in folder.images if image not in used]:
        yield f"Left out {counted(images, 'image(s) that have no label')}"
    for found in label_files.find(survey.root, used):
        yield f"Did not use {counted(found.files, found.kind)}"
    packed = [file for file in survey.root.all_others if file.lower().endswith(archives.SUFFIXES) and file not in used]
    if packed and listing.layout in ("folders", "csv", "coco", "coco-masks", "masks", "voc", "yolo"):
        yield f"Did not unpack {counted(packed, 'archive(s)')}"
    if survey.unfollowed_links:
        links = counted(survey.unfollowed_links, "link(s)")
        yield f"Did not follow {links}: each leads upwards, or to a folder that is read under another name"
    if survey.denied:
        yield f"Had no permission to open {counted([error.filename for error in survey.denied], 'folder(s)')}"
