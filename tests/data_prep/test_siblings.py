"""Siblings stay on one side of a hold-out and in one fold."""

import hashlib
import json
import re
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
from making import bursts, read_back, shot
from PIL import Image
from sklearn.datasets import load_digits

from data_prep import look_alikes
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.holdout import Fold, occurrences
from data_prep.preparation import PrepareOptions, prepare
from data_prep.reader import ShardReader
from pipelines.runtime.inputs.data import open_data


def scenes_in(data, split):
    return {int(re.search(r"scene(\d+)", name)[1]) for name in data.split(split).source.to_pylist()}


def patterns(pictures):
    return look_alikes.patterns_of(list(map(look_alikes.thumbnail, pictures)))


def test_bursts_stay_together_in_the_index_and_in_the_shards(tmp_path, cli):
    source = bursts(tmp_path / "photos", range(60), range(4))
    status, _, error = cli("prepare", source, "--out", "set", "--shard-samples", 100)
    assert status == 0 and "240 of the 240 images have siblings (by look), in 60 groups of up to 4" in error
    assert (tmp_path / "set/siblings.png").is_file()
    data = PreparedSet(tmp_path / "set")
    assert scenes_in(data, "val") and not scenes_in(data, "val") & scenes_in(data, "train")
    for split in ("train", "val"):
        members = []
        for shard in (tmp_path / "set").glob(f"{split}-*.tar"):
            with tarfile.open(shard) as tar:
                members += tar.getnames()
        keys = data.index.filter(data.is_in(split))["key"].to_pylist()
        assert sorted(members) == sorted(f"{key}.{suffix}" for key in keys for suffix in ("png", "cls", "json"))
    for name, (label, pixels) in read_back(tmp_path / "set").items():
        assert name.startswith(label) and np.array_equal(pixels, Image.open(source / name))

    for holdout in (0.3, *(Fold(number, 3) for number in (1, 2, 3))):
        other = PreparedSet(tmp_path / "set", holdout)
        assert not scenes_in(other, "val") & scenes_in(other, "train")
    folds = [scenes_in(PreparedSet(tmp_path / "set", Fold(number, 3)), "val") for number in (1, 2, 3)]
    assert list(map(len, folds)) == [20, 20, 20] and len(set().union(*folds)) == 60
    assert PreparedSet(tmp_path / "set", 0).counts == {"train": 240}
    with pytest.raises(DataError, match="240 images in 60 groups of siblings are too few for 61 folds"):
        PreparedSet(tmp_path / "set", Fold(1, 61))


def test_a_set_whose_siblings_were_never_sought_has_no_folds(tmp_path):
    prepare(bursts(tmp_path / "source", range(8), [0, 1]), tmp_path / "set")
    index, manifest = tmp_path / "set/index.parquet", tmp_path / "set/manifest.json"
    pq.write_table(pq.read_table(index).drop_columns(["look_alikes", "lot"]), index)  # as 0.2.0 wrote it
    digest = hashlib.sha256(index.read_bytes()).hexdigest()
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"index_sha256": digest}))
    assert sum(PreparedSet(tmp_path / "set").counts.values()) == 16
    with pytest.raises(DataError, match="earlier version, which looked for no siblings"):
        PreparedSet(tmp_path / "set", Fold(1, 2))


def test_a_mask_moves_with_its_image(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / "source" / folder).mkdir(parents=True)
    for scene, number in np.ndindex(30, 3):
        shot(scene, number).save(tmp_path / f"source/images/scene{scene}-{number}.png")
        mask = (np.arange(32 * 32).reshape(32, 32) <= 3 * scene + number).astype(np.uint8)
        Image.fromarray(mask).save(tmp_path / f"source/masks/scene{scene}-{number}.png")
    prepare(tmp_path / "source", tmp_path / "set")
    data = PreparedSet(tmp_path / "set")
    assert not scenes_in(data, "val") & scenes_in(data, "train")
    samples = data.split("all")
    for name, label in zip(samples.source.to_pylist(), ShardReader(samples).labels(list(range(90))), strict=True):
        scene, number = map(int, re.findall(r"\d+", name))
        assert samples.codec.mask(label).sum() == 3 * scene + number + 1


def test_a_burst_that_grows_keeps_its_side(tmp_path):
    source = bursts(tmp_path / "photos", range(50), range(8, 10))
    storage = Location.of(tmp_path / "runs")
    trained = scenes_in(open_data(str(source), storage), "train")
    prepare(source, tmp_path / "kept")

    bursts(source, range(60), range(10, 12))
    prepare(source, tmp_path / "fresh")  # which knows nothing of the others
    assert not scenes_in(PreparedSet(tmp_path / "fresh"), "val") & trained

    bursts(source, range(60), [1], prefix="earlier")  # these come first by name
    prepare(source, tmp_path / "kept", PrepareOptions(overwrite=True))
    for data in (open_data(str(source), storage), PreparedSet(tmp_path / "kept")):
        assert scenes_in(data, "val") & set(range(50)) == set(range(50)) - trained


def test_a_pattern_and_a_column_name_groups_that_do_not_look_alike(tmp_path, cli):
    rows = ["path,label,patient_id"]
    for patient, scan in np.ndindex(40, 3):
        name = f"{'ab'[patient % 2]}/scene{patient}-{scan}.png"
        (file := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        shot(3 * patient + scan).save(file)
        rows.append(f"photos/{name},{name[0]},p{patient}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    for number, words in enumerate([["table.csv"], ["photos", "--group-pattern", r"scene(\d+)"]]):
        assert "(as the source names them), in 40 groups" in cli("prepare", *words, "--out", number)[2]
        data = PreparedSet(tmp_path / str(number))
        assert not scenes_in(data, "val") & scenes_in(data, "train")
    plan = json.loads(cli("train", "data.path=photos", r"data.group_pattern=scene\d+", "--dry-run", "--json")[1])
    assert plan["splits"]["val"] % 3 == 0
    for pattern, refusal in {"(": "no regular expression", "case": "nothing in any", "png": "the same text"}.items():
        status, _, error = cli("prepare", "photos", "--group-pattern", pattern, "--dry-run")
        assert status == 2 and refusal in error


def test_images_that_merely_look_alike_are_no_group():
    digits = load_digits()
    pictures = [Image.fromarray((image * 15).astype(np.uint8)) for image in digits.images]
    sizes = occurrences(look_alikes.find(patterns(pictures), digits.target, np.arange(len(pictures))))
    assert sizes.max() < 10 and (sizes > 1).mean() < 0.05


def test_a_large_set_is_searched_in_blocks(monkeypatch):
    monkeypatch.setattr(look_alikes, "BLOCK", 64)
    monkeypatch.setattr(look_alikes, "AT_ONCE", 64)
    found = patterns([shot(scene, number) for number in range(2) for scene in range(300)])
    numbers = look_alikes.find(found, np.zeros(600), np.arange(600))
    assert len(set(numbers[:300])) == 300 and (numbers[:300] == numbers[300:]).mean() > 0.97
