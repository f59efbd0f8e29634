"""Choosing between a source's class folders, tables, masks and boxes, or refusing where none explains it."""

from data_prep.errors import DataError, OneClassError
from data_prep.listing import Listing
from data_prep.names import some_of
from data_prep.sources import folders, label_files, masks, other_tasks, structure, task_signs
from data_prep.sources.folders import Arrangement
from data_prep.sources.label_files import LabelFiles
from data_prep.sources.segmentation import pairs
from data_prep.sources.survey import Folder, Survey
from data_prep.sources.tables import label_columns, reading
from data_prep.sources.tables.discovery import FoundTables
from data_prep.sources.tables.options import TableOptions
from data_prep.sources.tables.table import Table

_FOLDERS_ANYWAY = "To take the folders as the classes, pass --layout folders to `couplformer prepare`."
LEAST_MASKS = 0.2  # of the files in what look like class folders


def read(survey: Survey, root: Folder, layout: str | None, options: TableOptions) -> Listing:
    """Read a surveyed source. `root` is the folder inside any wrappers, and `layout` is `csv`, `folders` or None."""
    if layout == "csv":
        return _from_tables(survey, FoundTables(survey, options))
    arrangement = folders.arrange(root)
    if layout == "folders":
        return _from_folders(survey, arrangement, masks.find(survey.root))

    tables = FoundTables(survey, options)
    paired = pairs.find(survey.root, least_share=0 if arrangement.doubts else LEAST_MASKS)
    rivals = [table for table in tables.labelled if not (paired.masks_of and task_signs.comes_with_masks(table))]
    has_headers = any(table.shape.has_header for table in rivals)
    if has_headers and _tables_come_first(arrangement, tables.labelled):
        return _from_tables(survey, tables)
    # VOC and others keep lists without a header beside their boxes and masks. Such lists are not the labels.
    mask_files = masks.find(survey.root)
    annotations = label_files.find(survey.root, tables.files())
    is_for_another_task = task_signs.is_for_another_task(arrangement, annotations, mask_files)
    if rivals and not is_for_another_task and _tables_come_first(arrangement, tables.labelled):
        return _from_tables(survey, tables)
    if is_for_another_task or arrangement.doubts or task_signs.masks_would_be_a_class(arrangement, paired):
        if listing := _for_another_task(survey, arrangement, paired, annotations):
            return listing
        raise _refusal(survey, arrangement, tables, annotations, mask_files)

    _refuse_two_labellings(survey, arrangement, tables.labelled)
    listing = _from_folders(survey, arrangement, [])
    if tables.all:
        names = some_of([survey.name_of(table.file) for table in tables.all])
        taken = "Labels and splits" if _give_splits(tables.all, arrangement) else "Labels"
        remedy = "; for that, pass --layout csv" if tables.labelled else ""
        listing.warnings.append(f"{taken} were taken from the folders, and not from {names}{remedy}")
    listing.warnings += tables.warnings()
    listing.explained |= tables.files()
    return listing


def _for_another_task(
    survey: Survey, arrangement: Arrangement, paired: pairs.Pairs, annotations: list[LabelFiles]
) -> Listing | None:
    try:
        listing = other_tasks.read(survey, paired, annotations)
    except DataError as error:
        if arrangement.doubts:
            raise
        raise DataError(f"{error}\n{_FOLDERS_ANYWAY}") from None
    if listing and not arrangement.doubts and len(_with_items(arrangement, listing)) > 1:
        listing.warnings.append(f"This is read for {listing.codec.task}. {_FOLDERS_ANYWAY}")
    return listing


def _with_items(arrangement: Arrangement, listing: Listing) -> set[str]:
    """Name the would-be classes that the listing has images of."""
    class_of = arrangement.class_by_image()
    return {class_of[item.path] for item in listing.items if item.path in class_of}


def _from_tables(survey: Survey, tables: FoundTables) -> Listing:
    chosen = tables.to_read()
    listing = reading.read(chosen, survey.root.path)
    if unused := [survey.name_of(table.file) for table in tables.all if table not in chosen]:
        listing.warnings.append(f"Did not take labels or splits from {some_of(unused)}")
    listing.warnings += tables.warnings()
    listing.explained |= tables.files()
    return listing


def _from_folders(survey: Survey, arrangement: Arrangement, mask_files: list[str]) -> Listing:
    if survey.denied:  # a class would go missing
        raise survey.denied[0]
    if not arrangement.parts:
        raise DataError(f"{survey.root.path} cannot be read as class folders: {arrangement.doubts[0]}")
    return folders.read(arrangement, set(mask_files))


def _tables_come_first(arrangement: Arrangement, tables: list[Table]) -> bool:
    """Tell whether the tables say more than the folders do."""
    if arrangement.doubts:
        return True
    root = arrangement.root
    if any(table.has_usual_header and not table.file.is_relative_to(root.path) for table in tables):
        return True  # the table lies beside one folder of images, however that is divided
    listed = {image for table in tables for images in table.images for image in images}
    if 2 * len(listed.intersection(root.images)) > root.image_count:
        return True
    classified = arrangement.class_by_image()
    labels_more = not listed <= classified.keys()
    return labels_more and _give_splits(tables, arrangement) and 2 * len(listed & classified.keys()) > len(classified)


def _give_splits(tables: list[Table], arrangement: Arrangement) -> bool:
    """Tell whether the tables have a split that the folders lack."""
    splits = {table.split_of(row) for table in tables for row in table.rows} - {None}
    return len(splits) > 1 and splits > {part.split for part in arrangement.parts} - {None}


def _refuse_two_labellings(survey: Survey, arrangement: Arrangement, tables: list[Table]) -> None:
    """Refuse a source whose tables divide most of its images into other classes than its folders do."""
    # A column such as `country` says more about the images; only what is named as labels is a rival.
    tables = [table for table in tables if label_columns.is_named_as_labels(table)]
    if not tables:
        return
    class_of = arrangement.class_by_image()
    differing = [table for table in tables if _differs(table, class_of)]
    covered = {image for table in differing for images in table.images for image in images if image in class_of}
    if covered and 2 * len(covered) >= len(class_of):
        table = differing[0]
        raise DataError(
            f"{survey.root.path} is labelled in two ways that disagree: by the folders {some_of(arrangement.classes)}, "
            f"and by {table.headings(label_columns.candidates(table))} in {survey.name_of(table.file)}. "
            "Pass --layout csv or --layout folders to `couplformer prepare`."
        )


def _differs(table: Table, class_of: dict[str, str]) -> bool:
    columns = label_columns.candidates(table)
    rows = [
        (class_of[images[0]], row.cells)
        for row, images in zip(table.rows, table.images, strict=True)
        if len(images) == 1 and images[0] in class_of
    ]
    if label_columns.are_flags(table, columns):
        return not task_signs.is_one_to_one(
            {(name, str([cells[column] for column in columns])) for name, cells in rows}
        )
    are_numbers = all(cells[column].isdecimal() for column in columns for _, cells in rows)
    if are_numbers and (len(columns) > 1 or len({cells[columns[0]] for _, cells in rows}) == len(rows)):
        return False  # several numbers for an image are its box or its size, and a number of its own is an id
    return not any(
        task_signs.is_one_to_one({(name, cells[column].casefold()) for name, cells in rows if cells[column]})
        for column in columns
    )


def _refusal(
    survey: Survey, arrangement: Arrangement, tables: FoundTables, annotations: list[LabelFiles], mask_files: list[str]
) -> DataError:
    """Say what was seen, and for each thing what would settle it."""
    if not (survey.root.image_count or tables.all or tables.errors):
        if survey.denied:
            return DataError(str(survey.denied[0]))
        others = [survey.name_of(file) for file in survey.root.all_others]
        held = f"; it holds {some_of(others)}" if others else ""
        return DataError(f"no images found under {survey.root.path}{held}")
    seen = list(arrangement.doubts)
    if mask_files:
        example = survey.name_of(mask_files[0])
        seen.append(f"{len(mask_files)} image(s) are masks, such as {example}: to train on them, pass --layout masks")
    for found in annotations:
        seen.append(f"it has {len(found.files)} {found.kind}, such as {survey.name_of(found.files[0])}: {found.remedy}")
    for table in tables.all[:3]:
        seen.append(tables.why_not_read(table))
    seen += map(str, tables.errors[:3])
    if arrangement.parts:
        remedy = f"Its folders would give the class(es) {some_of(arrangement.classes)}. {_FOLDERS_ANYWAY}"
    else:
        remedy = "Put each class's images in a folder of its own, or give a CSV of paths and labels."
    has_only_images = len(seen) == len(arrangement.doubts)
    if has_only_images:
        remedy += " For images without labels, pass --layout unlabelled."
    listed = "".join(f"\n  - {line}" for line in seen)
    message = f"cannot tell how {survey.root.path} is labelled:{listed}\n{remedy}"
    if len(arrangement.classes) == 1 and (has_only_images or not structure.is_storage(arrangement.classes[0])):
        return OneClassError(message)
    return DataError(message)
