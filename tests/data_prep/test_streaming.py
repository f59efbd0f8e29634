import multiprocessing
import shutil

import numpy as np
import pytest
import torch
from making import class_folders, files_in, read_back
from servers import web_server

from couplformer.preprocessing import Preprocessing
from couplformer.training.augmentation import EvaluationTransform
from data_prep import cache, files
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.files import Location, cache_home
from data_prep.loader import EvaluationBatches, LoaderOptions, TrainingBatches
from data_prep.preparation import PrepareOptions, prepare

TRANSFORM = EvaluationTransform(Preprocessing((16, 16), (0.5,) * 3, (0.5,) * 3))


@pytest.fixture(autouse=True)
def _small_scale(monkeypatch):
    monkeypatch.setattr(cache, "BLOCK", 8192)
    monkeypatch.setattr(files, "RETRY_PAUSES", (0.01, 0.01, 0.01))


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    prepare(class_folders(root / "source", 160), root / "shards", PrepareOptions(shard_samples=20, holdout=0))
    return root / "shards"


def epochs(place, count=1, **options):
    batches = TrainingBatches(PreparedSet(place).split("train"), TRANSFORM, 24, 0, LoaderOptions(**options))
    return torch.cat([batch["images"] for batch in batches.between(0, count * batches.steps_per_epoch)])


def total_size(folder, pattern):
    return sum(file.stat().st_size for file in folder.glob(pattern))


def test_preparing_to_s3_and_streaming_from_it(photos, shards, bucket):
    prepare(photos, f"{bucket}/a set #1", PrepareOptions(shard_samples=10))
    remote = Location.of(f"{bucket}/a set #1")
    assert {name: (remote / name).read() for name in remote.children()} == files_in(shards)
    assert torch.equal(epochs(remote), epochs(shards))


@pytest.mark.slow
def test_loader_processes_stream_from_s3(photos, bucket):
    prepare(photos, f"{bucket}/set")
    assert torch.equal(epochs(f"{bucket}/set", processes=1), epochs(f"{bucket}/set"))


@pytest.mark.slow
def test_scoring_remote_shards_keeps_its_loader_processes_until_it_is_dropped(shards):
    with web_server(shards) as server:
        samples, others = PreparedSet(server.url).split("test"), set(multiprocessing.active_children())
        batches = EvaluationBatches(samples, TRANSFORM, 4, LoaderOptions(processes=1))
        first, [process] = [batch["images"] for batch in batches], set(multiprocessing.active_children()) - others
        torch.testing.assert_close([batch["images"] for batch in batches], first, rtol=0, atol=0)
        assert sum(map(len, first)) == 15 and set(multiprocessing.active_children()) - others == {process}
        del batches
        assert not process.is_alive()


def test_foreign_shards_on_s3_are_indexed_in_place(shards, bucket, tmp_path):
    for file in shards.glob("*.tar"):
        (Location.of(bucket) / "theirs" / file.name).write(file.read_bytes())
    assert prepare(f"{bucket}/theirs", tmp_path).splits == {"train": 48, "test": 15}
    pixels = [np.stack([image for _, image in read_back(place, "test").values()]) for place in (tmp_path, shards)]
    assert np.array_equal(*pixels) and not list(tmp_path.glob("*.tar"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[:4096], "is truncated"), (lambda data: data.replace(b"IDAT", b"IDAX"), "has been altered")],
)
def test_a_damaged_shard_on_s3_is_named(photos, bucket, damage, message):
    prepare(photos, f"{bucket}/set")
    shard = Location.of(f"{bucket}/set/train-000000.tar")
    shard.write(damage(shard.read()))
    with pytest.raises(DataError, match=f"{shard} {message}"):
        epochs(f"{bucket}/set")


@pytest.mark.parametrize("nodes", [1, 2, 4])
def test_each_node_fetches_about_its_share_of_the_bytes(many, nodes, monkeypatch, tmp_path):
    for node in range(nodes):
        monkeypatch.setenv("COUPLFORMER_CACHE", str(tmp_path / str(node)))
        with web_server(many) as server:
            assert torch.equal(epochs(server.url, rank=node, ranks=nodes), epochs(many, rank=node, ranks=nodes))
        assert 0.7 < sum(server.sent) / (total_size(many, "*.tar") / nodes) < 1.15


def test_a_later_epoch_comes_from_the_cache_even_if_that_was_damaged(many):
    with web_server(many) as server:
        expected, first = epochs(server.url), len(server.sent)
        next((cache_home() / "blocks").glob("*-0.block")).write_bytes(bytes(8192))
        assert torch.equal(epochs(server.url), expected)
    assert len(server.sent) - first < 12 < first


@pytest.mark.parametrize("limit", [0, 200_000])
def test_a_small_cache_stays_within_its_limit_and_does_not_thrash(many, limit):
    with web_server(many) as server:
        assert torch.equal(epochs(server.url, 2, cache_bytes=limit), epochs(many, 2))
    assert limit / 2 <= total_size(cache_home() / "blocks", "*-*.*") <= limit
    assert sum(server.sent) < 2.1 * total_size(many, "*.tar")


def test_a_new_set_displaces_an_old_one(many, shards):
    for folder in (many, shards):
        before = set((cache_home() / "blocks").glob("*.block"))
        with web_server(folder) as server:
            epochs(server.url, cache_bytes=200_000)
    assert len(set((cache_home() / "blocks").glob("*.block")) - before) > 10
    assert total_size(cache_home() / "blocks", "*-*.*") <= 200_000


def test_a_web_server_without_ranges_works(shards):
    with web_server(shards, ranges=False) as server:
        assert torch.equal(epochs(server.url), epochs(shards))


def test_passing_failures_are_retried_and_lasting_ones_named(shards, tmp_path):
    with web_server(shutil.copytree(shards, tmp_path / "site")) as server:
        shard = Location.of(server.url) / "train-000001.tar"
        server.failures = 3
        assert shard.read_range(5, 9) == (shards / shard.name).read_bytes()[5:14]
        server.failures = 3
        assert shard.size() == (shards / shard.name).stat().st_size
        server.failures = 99
        with pytest.raises(DataError, match=f"cannot reach {shard}: 503"):
            shard.read()
        server.failures = 0
        (tmp_path / "site" / shard.name).unlink()
        with pytest.raises(DataError, match=f"{shard} is missing"):
            epochs(server.url)


def test_only_known_schemes_are_opened():
    assert Location.of("pipe:touch ran").is_local
    with pytest.raises(DataError, match="use a local path or one of s3://"):
        Location.of("ftp://127.0.0.1/set")
