"""The listing of a multi-label source, which is the same whichever form the labels were written in."""

import json
from collections import Counter
from collections.abc import Iterator

from data_prep.labels import MULTI_LABELS
from data_prep.listing import Item, Listing


def listing_of(classes: list[str], items: list[Item], label_sets: list[set[int]]) -> Listing:
    """List images with the numbers of their classes. The items must already have their splits."""
    training = [labels for item, labels in zip(items, label_sets, strict=True) if item.split not in ("val", "test")]
    counts = Counter(label for labels in training for label in labels)
    shares = [counts[label] / max(1, len(training)) for label in range(len(classes))]
    labelled = []
    for item, labels in zip(items, label_sets, strict=True):
        numbers = sorted(labels)
        # A hold-out is stratified by one number. The rarest class is the one that it could most easily miss.
        rarest = min(numbers, key=lambda label: counts[label], default=len(classes))
        labelled.append(item._replace(label=rarest, annotation=json.dumps(numbers)))
    warnings = list(_warnings(classes, labelled))
    return Listing(classes, labelled, warnings=warnings, codec=MULTI_LABELS, class_shares=shares)


def _warnings(classes: list[str], items: list[Item]) -> Iterator[str]:
    if bare := [item for item in items if item.label == len(classes)]:
        yield f"{len(bare)} image(s) have no label, such as {bare[0].name}; they are kept, with every class absent"
    with_labels = {item.split for item in items if item.label < len(classes)}
    for split in sorted({item.split for item in bare if item.split and item.split not in with_labels}):
        yield f"No {split} image has a label; if their labels are not known, remove those rows"
