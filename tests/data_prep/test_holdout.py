"""The hold-out by content: what it promises as a folder grows, and that earlier sets keep their own draw."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import class_folders, picture

from data_prep import preparation
from data_prep.dataset import PreparedSet
from data_prep.holdout import fitting_folds, held_by_content
from data_prep.preparation import PrepareOptions, prepare, preview

IMAGES = st.lists(st.tuples(st.integers(0, 60), st.sampled_from([None, None, None, "a", "b", "c"])), max_size=40)
# Enough that some fall on each side by themselves.
ALWAYS = [(1000 + number, None) for number in range(40)]


def held(images, fraction=0.3):
    ids, groups = zip(*images, strict=True)
    return held_by_content(np.array(ids, np.uint64), np.zeros(len(ids)), groups, fraction, seed=0)


@given(IMAGES, IMAGES)
def test_new_images_never_move_one_from_train_to_val(old, new):
    before = held(ALWAYS + old)
    after = held(ALWAYS + old + new)[: len(before)]
    assert not (after & ~before).any()
    if not any(group for _, group in old + new):
        assert (after == before).all()


@given(IMAGES, st.randoms())
def test_copies_and_groups_lie_on_one_side_in_any_order(images, random):
    images = ALWAYS + images
    sides = dict(zip(images, held(images), strict=True))
    for place in (0, 1):
        for key in {image[place] for image in images} - {None}:
            assert len({side for image, side in sides.items() if image[place] == key}) == 1
    random.shuffle(images)
    assert dict(zip(images, held(images), strict=True)) == sides


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_a_handful_of_images_still_has_both_sides(fraction):
    assert 0 < held([(1, None), (2, None), (3, None)], fraction).sum() < 3
    assert not held([(1, "a"), (2, "a")], fraction).any()


def test_about_the_asked_share_is_held_out():
    assert held([(number, None) for number in range(20_000)], 0.1).mean() == pytest.approx(0.1, abs=0.007)


def val_of(folder, *how):
    return set(PreparedSet(folder, *how).split("val").crc32.tolist())


def test_renaming_and_adding_files_moves_no_image(tmp_path):
    source = class_folders(tmp_path / "photos", per_class=30)
    counts = prepare(source, tmp_path / "before").splits
    assert preview(source).splits == counts
    old = set(PreparedSet(tmp_path / "before").split("all").crc32.tolist())
    for file in list(source.glob("*/*")):
        file.rename(file.with_name(f"renamed-{99 - int(file.stem)}.png"))
        picture(seed=[7, int(file.stem), len(file.parent.name)]).save(file)
    prepare(source, tmp_path / "after")
    assert val_of(tmp_path / "after") & old == val_of(tmp_path / "before") < val_of(tmp_path / "after")
    assert val_of(tmp_path / "after", 0.1) == val_of(tmp_path / "after") < val_of(tmp_path / "after", 0.3)


def test_a_copy_of_each_file_lies_beside_its_original(tmp_path):
    source = class_folders(tmp_path / "photos", per_class=20)
    for file in list(source.glob("*/*")):
        shutil.copy(file, file.with_name(f"copy of {file.name}"))
    prepare(source, tmp_path / "set")
    assert not val_of(tmp_path / "set") & set(PreparedSet(tmp_path / "set").split("train").crc32.tolist())


def test_a_stratified_set_keeps_its_draw_when_it_is_prepared_again(tmp_path):
    source = class_folders(tmp_path / "photos", per_class=20)
    first = prepare(source, tmp_path / "set", PrepareOptions(draw="stratified"))
    stored = json.loads((file := tmp_path / "set/manifest.json").read_text())
    assert stored.pop("draw") == "stratified"
    file.write_text(json.dumps(stored | {"format_version": 1}))  # as version 0.1.0 wrote it
    assert (
        prepare(source, tmp_path / "set") == prepare(source, tmp_path / "set", PrepareOptions(overwrite=True)) == first
    )
    assert np.bincount(PreparedSet(tmp_path / "set", 0.25).split("val").label).tolist() == [5, 5, 5]
    again = prepare(source, tmp_path / "set", PrepareOptions(overwrite=True, draw="content"))
    assert again.fingerprint == prepare(source, tmp_path / "new").fingerprint != first.fingerprint


def test_a_class_without_scored_images_is_named(tmp_path):
    source = class_folders(tmp_path / "photos", per_class=2, classes=[f"class{number}" for number in range(12)])
    [warning] = preview(source).warnings
    prepare(source, tmp_path / "set")
    assert PreparedSet(tmp_path / "set").holdout_warning() == warning
    assert "have no image in val" in warning and "data.draw=stratified" in warning


def test_the_dry_run_of_a_large_source_says_that_it_estimates(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "PREVIEWED_FILES", 5)
    source = class_folders(tmp_path / "photos", per_class=20)
    reading = preview(source)
    assert "estimate" in reading.warnings[0] and reading.plan == prepare(source, tmp_path / "set").plan


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 15)), min_size=1, max_size=40), st.integers(0, 9))
def test_fitting_folds_part_no_group_and_keep_a_classs_only_group(images, seed):
    labels, groups = np.array(images).T
    folds = fitting_folds(labels, groups, seed)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert set(folds) - {-1} in [set(range(count)) for count in (0, 2, 3, 4, 5)]
    is_alone = np.array([len(set(groups[labels == label])) == 1 for label in labels])
    assert (folds[is_alone] == -1).all()
    assert is_alone.any() or len(set(labels)) == 1 or (folds >= 0).all()
    assert len(set(labels[folds >= 0])) != 1
    assert ((fitting_folds(labels, groups, seed + 1) >= 0) == (folds >= 0)).all()
