import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from couplformer.preprocessing import Preprocessing
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer_settings.training import AugmentSettings
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.loader import EvaluationBatches, LoaderOptions, TrainingBatches

PREPROCESSING = Preprocessing((16, 16), (0.5,) * 3, (0.5,) * 3)
TRANSFORM = TrainingTransform(AugmentSettings(crop=True, flip=True), PREPROCESSING, seed=3)


@settings(max_examples=12)
@given(batch=st.integers(7, 20), ranks=st.integers(1, 4), processes=st.integers(0, 2), start=st.integers(0, 7))
def test_global_batches_do_not_depend_on_workers_processes_or_the_first_step(shards, batch, ranks, processes, start):
    samples = PreparedSet(shards).split("train")
    expected = list(TrainingBatches(samples, TRANSFORM, batch, 3).between(0, 9))[start:]
    options = [LoaderOptions(rank, ranks, processes) for rank in range(ranks)]
    slices = [list(TrainingBatches(samples, TRANSFORM, batch, 3, each).between(start, 9)) for each in options]
    for whole, *parts in zip(expected, *slices, strict=True):
        for key, values in whole.items():
            assert torch.equal(values, torch.cat([part[key] for part in parts]))


@pytest.mark.parametrize("ranks", [1, 4, 20])
def test_evaluation_gives_each_sample_once_even_with_more_ranks_than_samples(shards, ranks):
    samples, transform = PreparedSet(shards).split("test"), EvaluationTransform(PREPROCESSING)
    batches = [b for rank in range(ranks) for b in EvaluationBatches(samples, transform, 4, LoaderOptions(rank, ranks))]
    assert torch.cat([batch["labels"] for batch in batches]).tolist() == samples.label.tolist()
    assert len(torch.cat([batch["images"] for batch in batches]).unique(dim=0)) == 15


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:4096]), "is truncated"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"IDAT", b"IDAX", 1)), "has been altered"),
        (lambda file: file.unlink(), "is missing"),
    ],
)
def test_a_damaged_shard_is_named(shards, tmp_path, damage, message, processes):
    damage(shutil.copytree(shards, tmp_path / "copy") / "train-000002.tar")
    batches = TrainingBatches(
        PreparedSet(tmp_path / "copy").split("train"), TRANSFORM, 8, 0, LoaderOptions(0, 1, processes)
    )
    with pytest.raises(DataError, match=f"^shard .*train-000002.tar {message}"):
        list(batches.between(0, 6))


def test_a_stratified_holdout_is_even_and_leaves_test_alone(shards):
    data = PreparedSet(shards, holdout=0.25, draw="stratified")
    assert data.counts == {"train": 36, "val": 12, "test": 15} and data.scored_split == "val"
    assert sorted(data.split("val").label) == [0] * 4 + [1] * 4 + [2] * 4
    assert not set(data.split("val").source.to_pylist()) & set(data.split("train").source.to_pylist())


def test_an_edited_index_or_a_newer_format_is_refused(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    (copy / "index.parquet").write_bytes(b"PAR1")
    with pytest.raises(DataError, match="does not match its manifest"):
        PreparedSet(copy)
    manifest = copy / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(DataError, match="shard format 3"):
        PreparedSet(copy)
