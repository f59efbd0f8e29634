"""Choosing between a source's class folders, tables, masks and boxes, or refusing where none explains it."""

from data_prep.errors import DataError, OneClassError
from data_prep.listing import Listing
from data_prep.names import some_of
from data_prep.sources import folders, label_files, other_tasks, structure
from data_prep.sources.folders import Arrangement
from data_prep.sources.label_files import LabelFiles
from data_prep.sources.other_tasks import is_one_to_one
from data_prep.sources.segmentation import pairs
from data_prep.sources.survey import Folder, Survey
from data_prep.sources.tables import reading
from data_prep.sources.tables.discovery import FoundTables, names_its_labels
from data_prep.sources.tables.label_columns import speaks_of_labels
from data_prep.sources.tables.options import TableOptions
from data_prep.sources.tables.table import Table

LEAST_MASKS = 0.2  # of the files in what look like class folders


def read(survey: Survey, root: Folder, layout: str | None, options: TableOptions) -> Listing:
    """Read a surveyed source. `root` is the folder inside any wrappers, and `layout` is `csv`, `folders` or None."""
    if layout == "csv":
        return _from_tables(survey, FoundTables(survey, options))
    arrangement = folders.arrange(root)
    paired = pairs.find(survey.root)
    mask_files = pairs.certain_masks(paired, survey.root)
    if layout == "folders":
        return _without_masks(survey, arrangement, mask_files)

    tables = FoundTables(survey, options)
    if not arrangement.doubts and len(mask_files) <= LEAST_MASKS * survey.root.image_count:
        paired = pairs.NO_PAIRS
    rivals = [table for table in tables.labelled if not (paired.masks_of and other_tasks.comes_with_masks(table))]
    tables_come_first = bool(rivals) and _tables_come_first(arrangement, tables.labelled)
    # VOC and others keep lists without a header beside their boxes and masks. Such lists are not the labels.
    if tables_come_first and any(table.shape.has_header for table in rivals):
        return _from_tables(survey, tables)
    annotations = label_files.find(survey.root, tables.files)
    is_for_another_task = other_tasks.is_for_another_task(arrangement, annotations, mask_files)
    if tables_come_first and not is_for_another_task:
        return _from_tables(survey, tables)
    if is_for_another_task or arrangement.doubts:
        if listing := other_tasks.read(survey, arrangement, paired, annotations):
            return listing
        raise _refusal(survey, arrangement, tables, annotations, mask_files)

    _refuse_two_labellings(survey, arrangement, tables.labelled)
    listing = folders.read(survey, arrangement, set())
    if tables.all:
        names = some_of([survey.name_of(table.file) for table in tables.all])
        taken = "Labels and splits" if _give_splits(tables.all, arrangement) else "Labels"
        remedy = "; for that, pass --layout csv" if tables.labelled else ""
        listing.warnings.append(f"{taken} were taken from the folders, and not from {names}{remedy}")
    return tables.account_for(listing)


def _without_masks(survey: Survey, arrangement: Arrangement, mask_files: list[str]) -> Listing:
    listing = folders.read(survey, arrangement, set(mask_files))
    if left_out := sorted(set(mask_files).difference(item.path for item in listing.items)):
        listing.warnings.append(f"Left out {survey.counted(left_out, 'image(s) that are masks')}")
        listing.explained.update(left_out)
    return listing


def _from_tables(survey: Survey, tables: FoundTables) -> Listing:
    listing = reading.read(tables.to_read(), survey.root.path)
    if unused := [survey.name_of(table.file) for table in tables.all if str(table.file) not in listing.explained]:
        listing.warnings.append(f"Did not take labels or splits from {some_of(unused)}")
    return tables.account_for(listing)


def _tables_come_first(arrangement: Arrangement, tables: list[Table]) -> bool:
    """Tell whether the tables say more than the folders do."""
    root = arrangement.root
    lies_beside_the_folders = any(one.has_usual_header and not one.file.is_relative_to(root.path) for one in tables)
    if arrangement.doubts or lies_beside_the_folders:
        return True
    listed = {image for table in tables for images in table.images for image in images}
    if 2 * len(listed.intersection(root.images)) > root.image_count:
        return True
    classified = arrangement.class_by_image().keys()
    adds_images = not listed <= classified
    covers_most = 2 * len(listed & classified) > len(classified)
    return adds_images and covers_most and _give_splits(tables, arrangement)


def _give_splits(tables: list[Table], arrangement: Arrangement) -> bool:
    """Tell whether the tables have a split that the folders lack."""
    splits = {table.split_of(row) for table in tables for row in table.rows} - {None}
    return len(splits) > 1 and splits > {part.split for part in arrangement.parts} - {None}


def _refuse_two_labellings(survey: Survey, arrangement: Arrangement, tables: list[Table]) -> None:
    """Refuse a source whose tables divide most of its images into other classes than its folders do."""
    # A column such as `country` says more about the images; only what is named as labels is a rival.
    named = [one for one in tables if one.has_flags or names_its_labels(one) or speaks_of_labels(one.file.stem)]
    class_of = arrangement.class_by_image() if named else {}
    differing = [table for table in named if _differs(table, class_of)]
    covered = {image for table in differing for images in table.images for image in images if image in class_of}
    if covered and 2 * len(covered) >= len(class_of):
        table = differing[0]
        raise DataError(
            f"{survey.root.path} is labelled in two ways that disagree: by the folders {some_of(arrangement.classes)}, "
            f"and by {table.headings(table.label_columns)} in {survey.name_of(table.file)}. "
            "Pass --layout csv or --layout folders to `couplformer prepare`."
        )


def _differs(table: Table, class_of: dict[str, str]) -> bool:
    columns = table.label_columns
    rows = [
        (class_of[images[0]], row.cells)
        for row, images in zip(table.rows, table.images, strict=True)
        if len(images) == 1 and images[0] in class_of
    ]
    if table.has_flags:
        return not is_one_to_one({(name, str([cells[column] for column in columns])) for name, cells in rows})
    are_numbers = all(cells[column].isdecimal() for column in columns for _, cells in rows)
    if are_numbers and (len(columns) > 1 or len({cells[columns[0]] for _, cells in rows}) == len(rows)):
        return False  # several numbers for an image are its box or its size, and a number of its own is an id
    return not any(
        is_one_to_one({(name, cells[column].casefold()) for name, cells in rows if cells[column]}) for column in columns
    )


def _refusal(
    survey: Survey, arrangement: Arrangement, tables: FoundTables, annotations: list[LabelFiles], mask_files: list[str]
) -> DataError:
    """Say what was seen, and for each thing what would settle it."""
    if not (survey.root.image_count or tables.files):
        if survey.denied:
            return DataError(str(survey.denied[0]))
        others = [survey.name_of(file) for file in survey.root.all_others]
        held = f"; it holds {some_of(others)}" if others else ""
        return DataError(f"no images found under {survey.root.path}{held}")
    seen = [f"it has {survey.counted(found.files, found.kind)}: {found.remedy}" for found in annotations]
    if mask_files:
        seen.append(f"{survey.counted(mask_files, 'image(s) are masks')}: to train on them, pass --layout masks")
    seen += tables.reasons()
    if arrangement.parts:
        remedy = f"Its folders would give the class(es) {some_of(arrangement.classes)}. {folders.ANYWAY}"
    else:
        remedy = "Put each class's images in a folder of its own, or give a CSV of paths and labels."
    if not seen:
        remedy += " For images without labels, pass --layout unlabelled."
    listed = "".join(f"\n  - {line}" for line in [*arrangement.doubts, *seen])
    message = f"cannot tell how {survey.root.path} is labelled:{listed}\n{remedy}"
    if len(arrangement.classes) == 1 and not (seen and structure.is_storage(arrangement.classes[0])):
        return OneClassError(message)
    return DataError(message)
