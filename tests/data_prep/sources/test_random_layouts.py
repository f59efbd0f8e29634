import json
from pathlib import Path

import pytest
from layouts import build

from data_prep import sources
from data_prep.errors import DataError

SEEDS_PER_TEST = 50


def check(root, seed):
    built = build(root, seed)
    (root / "work").mkdir()
    if built.is_ambiguous:
        with pytest.raises(DataError, match="--label-column|--layout csv"):
            sources.read(str(built.source), root / "work")
        return
    listing = sources.read(str(built.source), root / "work")
    read = [[listing.classes[item.label], item.split, Path(item.path).read_text()] for item in listing.items]
    assert sorted(content for _, _, content in read) == sorted(sample.content for sample in built.samples)
    for label, split, content in read:
        assert [label, split] == json.loads(content)[:2]


@pytest.mark.parametrize("first", range(0, 200, SEEDS_PER_TEST))
def test_no_layout_is_misread_and_only_ambiguous_ones_are_refused(tmp_path, first):
    for seed in range(first, first + SEEDS_PER_TEST):
        check(tmp_path / f"seed-{seed}", seed)
