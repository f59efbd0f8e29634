import contextlib
import itertools
import math
import shutil

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from making import class_folders, encoded, files_in, picture, read_back
from PIL import Image

from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.holdout import choose_holdout
from data_prep.preparation import PrepareOptions, prepare, run_here

SMALL_SHARDS = PrepareOptions(shard_samples=10)


def test_shards_hold_the_original_images_and_labels(photos, shards):
    stored = read_back(shards)
    assert len(stored) == 63
    for name, (label, pixels) in stored.items():
        assert label == name.split("/")[1] and np.array_equal(pixels, Image.open(photos / name))


def test_stock_webdataset_reads_the_same_images_and_labels(photos, shards):
    ours, classes = read_back(shards), PreparedSet(shards).manifest.classes
    stock = webdataset.WebDataset(sorted(map(str, shards.glob("*.tar"))), shardshuffle=False)
    for sample in stock:
        assert (
            sample["png"]
            == (photos / webdataset.autodecode.basichandlers("json", sample["json"])["source"]).read_bytes()
        )
    for pixels, label, about in stock.decode("rgb8").to_tuple("png", "cls", "json"):
        name, expected = ours.pop(about["source"])
        assert classes[label] == name and np.array_equal(pixels, expected)
    assert not ours


def test_the_manifest_has_the_training_images_statistics(shards):
    pixels = np.stack([image for _, image in read_back(shards, "train").values()]) / 255
    manifest = PreparedSet(shards).manifest
    assert manifest.mean == pytest.approx(pixels.mean((0, 1, 2)), abs=1e-5)
    assert manifest.std == pytest.approx(pixels.std((0, 1, 2)), abs=1e-5)


def test_class_sorted_input_is_shuffled_as_it_is_written(shards):
    assert len(set(PreparedSet(shards).split("train").label[:10])) > 1


def test_the_same_input_gives_the_same_bytes_anywhere_in_any_job_order(photos, shards, tmp_path):
    prepare(
        shutil.copytree(photos, tmp_path / "moved"), tmp_path / "out", SMALL_SHARDS, lambda jobs: run_here(jobs[::-1])
    )
    assert files_in(tmp_path / "out") == files_in(shards)


def test_an_interrupted_preparation_does_only_what_is_left(photos, shards, tmp_path):
    def interrupted(jobs):
        yield from itertools.islice(run_here(jobs), 3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(photos, tmp_path, SMALL_SHARDS, interrupted)
    assert not (tmp_path / "manifest.json").exists()
    left = []
    prepare(photos, tmp_path, SMALL_SHARDS, lambda jobs: left.extend(jobs) or run_here(jobs))
    assert len(left) == 4 and files_in(tmp_path) == files_in(shards)


def test_a_prepared_set_is_replaced_only_on_request(tmp_path):
    source, out = class_folders(tmp_path / "source", 10), tmp_path / "out"
    first = prepare(source, out, SMALL_SHARDS)
    assert prepare(source, out, SMALL_SHARDS, run=None) == first
    shutil.rmtree(source / "red")
    with pytest.raises(DataError, match="--overwrite"):
        prepare(source, out, SMALL_SHARDS)
    (out / "notes.txt").write_text("mine")
    second = prepare(source, out, PrepareOptions(overwrite=True))
    assert second.classes == ["blue", "green"] and second.fingerprint != first.fingerprint
    assert set(files_in(out)) == {*second.shards, "index.parquet", "manifest.json", "notes.txt"}


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_overwrite_that_is_interrupted_at_any_step_leaves_a_whole_set(
    request, tmp_path, monkeypatch, cli, is_remote
):
    out = Location.of(f"{request.getfixturevalue('bucket')}/set" if is_remote else tmp_path / "out")
    old = class_folders(tmp_path / "old", 3)
    new = class_folders(tmp_path / "new", 2, seed=1)
    steps_left = [math.inf]

    def interrupted(step):
        def run(location, *arguments, **options):
            steps_left[0] -= location.uri.startswith(out.uri)
            if steps_left[0] < 0:
                raise KeyboardInterrupt
            return step(location, *arguments, **options)

        return run

    for name in ("write", "remove", "copy_to"):
        monkeypatch.setattr(Location, name, interrupted(getattr(Location, name)))
    counts = []
    for steps in range(12):
        prepare(old, out, PrepareOptions(holdout=0, shard_samples=3, overwrite=True))
        steps_left[0] = steps
        with contextlib.suppress(KeyboardInterrupt):
            prepare(new, out, PrepareOptions(holdout=0, shard_samples=3, overwrite=True))
        steps_left[0] = math.inf
        counts.append(len(read_back(out)))
    assert counts == sorted(counts, reverse=True) and set(counts) == {9, 6}
    assert cli("prepare", new, "--out", out, "--holdout", 0, "--shard-samples", 3, "--overwrite")[0] == 0
    assert set(out.file_sizes()) == {
        "train-000000.tar",
        "train-000001.tar",
        "index.parquet",
        "manifest.json",
        "samples.png",
    }


def test_a_folder_with_other_files_is_left_alone(photos, tmp_path):
    (tmp_path / "train-000000.tar").write_text("mine")
    with pytest.raises(DataError, match="already holds other files"):
        prepare(photos, tmp_path)
    assert files_in(tmp_path) == {"train-000000.tar": b"mine"}


def test_unreadable_files_are_all_named_and_stop_it_unless_skipped(tmp_path):
    source, out = class_folders(tmp_path / "source"), tmp_path / "out"
    (source / "red" / "cut.jpg").write_bytes(encoded(picture(size=(99, 99)), "JPEG")[:900])
    (source / "blue" / "empty.png").touch()
    (source / "blue" / "gone.png").symlink_to("nowhere")
    with pytest.raises(
        DataError, match=r"(?s)3 file.*empty.png: the file is empty.*gone.png: no such.*cut.jpg: .*trunc"
    ):
        prepare(source, out)
    assert not (out / "manifest.json").exists()
    assert prepare(source, out, PrepareOptions(skip_unreadable=True)).skipped == 3
    assert len(read_back(out)) == 12


def test_resizing_shrinks_the_short_side_and_never_enlarges(tmp_path):
    source = class_folders(tmp_path / "source", 1)
    picture(size=(200, 100)).save(source / "red" / "wide.jpg")
    prepare(source, tmp_path / "out", PrepareOptions(resize=32))
    shapes = {name: pixels.shape for name, (_, pixels) in read_back(tmp_path / "out").items()}
    assert shapes["red/wide.jpg"] == (32, 64, 3) and shapes["red/0.png"] == (16, 16, 3)


def test_digits(tmp_path):
    manifest = prepare("digits", tmp_path)
    assert manifest.splits == {"train": 1438, "test": 359} and manifest.classes == list("0123456789")
    assert read_back(tmp_path)["digits[3]"][0] == "3"


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.floats(0.05, 0.5), st.integers(0, 99))
def test_a_holdout_takes_its_share_of_each_class(counts, fraction, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    held = choose_holdout(labels, [None] * len(labels), fraction, seed)
    for label, count in enumerate(counts):
        assert held[labels == label].sum() == min(count - 1, max(1, round(count * fraction)))


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([None, *"abcdefgh"])), min_size=1), st.integers(0, 99))
def test_a_group_never_straddles_a_holdout_and_no_class_leaves_training(rows, seed):
    labels, groups = np.array([label for label, _ in rows]), [group for _, group in rows]
    held = choose_holdout(labels, groups, 0.3, seed)
    assert set(labels[~held]) == set(labels)
    for group in set(groups) - {None}:
        assert len({is_held for is_held, other in zip(held, groups, strict=True) if other == group}) == 1


def test_a_source_too_small_for_a_holdout_says_why(tmp_path, caplog):
    assert prepare(class_folders(tmp_path / "source", per_class=1), tmp_path / "out").splits == {"train": 3}
    assert "would leave a class with no images" in caplog.text


def test_a_failed_overwrite_keeps_the_old_set(shards, tmp_path):
    out, source = shutil.copytree(shards, tmp_path / "out"), class_folders(tmp_path / "source")
    (source / "red" / "empty.png").touch()
    for attempt, message in ((source, "cannot be read"), (out, "already a prepared set")):
        with pytest.raises(DataError, match=message):
            prepare(attempt, out, PrepareOptions(overwrite=True))
        assert len(read_back(out)) == 63
    prepare(source, out, PrepareOptions(overwrite=True, skip_unreadable=True))
    assert len(read_back(out)) == 12 and len(list(out.glob("*.tar"))) == 2
