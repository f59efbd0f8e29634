import contextlib
import multiprocessing
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from making import class_folders, files_in, read_back
from servers import wait_until, web_server

from couplformer.preprocessing import Preprocessing
from couplformer.training.augmentation import EvaluationTransform
from data_prep import cache, order, read_ahead, remote_shards, retries
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError, UnreachableError
from data_prep.files import Location, RemoteFile, cache_home
from data_prep.loader import EvaluationBatches, LoaderOptions, TrainingBatches
from data_prep.preparation import PrepareOptions, prepare

TRANSFORM = EvaluationTransform(Preprocessing((16, 16), (0.5,) * 3, (0.5,) * 3))


@pytest.fixture(autouse=True)
def _small_scale(monkeypatch):
    monkeypatch.setattr(remote_shards, "BLOCK", 8192)
    monkeypatch.setattr(remote_shards, "BLOCK_SAMPLES", 1)
    monkeypatch.setattr(read_ahead, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.002)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 0.01)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    prepare(class_folders(root / "source", 160), root / "shards", PrepareOptions(shard_samples=20, holdout=0))
    return root / "shards"


def epochs(place, count=1, window=None, **options):
    samples = PreparedSet(place).split("train")
    batches = TrainingBatches(samples, TRANSFORM, 24, 0, LoaderOptions(**options), order.lane_sampler, window)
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


def test_passing_failures_are_retried_and_lasting_ones_named(shards, tmp_path, monkeypatch):
    with web_server(shutil.copytree(shards, tmp_path / "site")) as server:
        shard = Location.of(server.url) / "train-000001.tar"
        server.failures = 20
        assert shard.read_range(5, 9) == (shards / shard.name).read_bytes()[5:14]
        server.failures = 3
        assert shard.size() == (shards / shard.name).stat().st_size
        server.failures = 9999
        monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.2)
        with pytest.raises(DataError, match=f"cannot reach {shard}: 503"):
            shard.read()
        server.failures = 0
        (tmp_path / "site" / shard.name).unlink()
        with pytest.raises(DataError, match=f"{shard} is missing"):
            epochs(server.url)


@contextlib.contextmanager
def as_bucket(folder, monkeypatch):
    """To a reader, S3 is a web server with ranges. This one counts its requests, which moto's does not."""
    with web_server(folder.parent) as server:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "key")
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
        yield server, f"s3://{folder.name}"


def test_with_a_window_a_small_cache_costs_one_request_a_block(many, monkeypatch, caplog):
    monkeypatch.setattr(remote_shards, "BLOCK", 1 << 20)  # so a block is a shard of 20 samples
    limit = total_size(many, "*.tar") // 3
    with as_bucket(many, monkeypatch) as (server, uri):
        assert torch.equal(epochs(uri, 2, 20, cache_bytes=limit), epochs(many, 2, 20))
        blocks = [size for size in server.sent if size in {file.stat().st_size for file in many.glob("*.tar")}]
        assert 24 + 24 - 8 <= len(blocks) <= 24 + 24 and len(server.sent) < len(blocks) + 2 + 4
        assert server.heads <= 24 + 2 + 4 and total_size(cache_home() / "blocks", "*-*.*") <= limit
        assert not caplog.text

        server.sent.clear()
        server.heads = 0
        assert torch.equal(epochs(uri, cache_bytes=limit), epochs(many))
        assert len(server.sent) > 300 and server.heads <= 2 * 24 + 2 and "data.shuffle_window" in caplog.text


@pytest.mark.parametrize(("share", "processes"), [(0.1, 0), pytest.param(0, 1, marks=pytest.mark.slow)])
def test_blocks_without_room_in_the_cache_wait_in_memory(many, monkeypatch, caplog, share, processes):
    monkeypatch.setattr(read_ahead, "MOST_IN_MEMORY", total_size(many, "*.tar") // 4)
    limit = int(share * total_size(many, "*.tar"))
    with as_bucket(many, monkeypatch) as (server, uri):
        assert torch.equal(epochs(uri, 2, 20, cache_bytes=limit, processes=processes), epochs(many, 2, 20))
        assert sum(server.sent) < 2.2 * total_size(many, "*.tar") and not caplog.text
        assert sum(size < 4096 for size in server.sent) < 8  # the manifest, and no single samples
    assert total_size(cache_home() / "blocks", "*-*.*") <= limit


def test_a_window_is_chosen_only_for_shuffled_remote_samples_that_outgrow_the_cache(many):
    size = total_size(many, "*.tar")
    assert read_ahead.fitting_window(PreparedSet(many).split("train"), size // 10) is None
    with web_server(many) as server:
        samples = PreparedSet(server.url).split("train")
        assert [read_ahead.fitting_window(samples, limit) for limit in (size, size - 1, size // 3)] == [None, 128, 64]
        assert read_ahead.fitting_window(replace(samples, label=np.sort(samples.label)), size // 3) is None


def test_blocks_are_fetched_before_they_are_due(many):
    with web_server(many) as server:
        batches = TrainingBatches(PreparedSet(server.url).split("train"), TRANSFORM, 24, 0, window=20).between(0, 20)
        next(batches)
        wait_until(lambda: total_size(cache_home() / "blocks", "*.block") > 0.7 * total_size(many, "*.tar"))
        batches.close()
    assert not list((cache_home() / "blocks/locks").glob("holds-*"))


def test_a_block_that_another_process_holds_stays_until_that_process_dies():
    names = [f"{'a' * 24}-{number}.block" for number in range(3)]
    code = f"from data_prep.cache import BlockCache; c = BlockCache(9); c.hold({names[:2]}); print(); input()"
    blocks = cache.BlockCache(20)
    assert blocks.fill(names[0], 10, lambda: bytes(10))
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert [blocks.fill(name, 10, lambda: bytes(10)) for name in names] == [True, True, False]
        holder.kill()
    assert blocks.fill(names[2], 10, lambda: b"0123456789") and blocks.read(names[2], 2, 3) == b"234"


def test_the_cache_takes_half_of_the_free_disk_and_prefers_a_scratch_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=len(str(path)), free=1000))
    assert cache.BlockCache(cache.DEFAULT_LIMIT).fill(f"{'a' * 24}-0.block", 200, lambda: bytes(200))
    assert cache.BlockCache(cache.DEFAULT_LIMIT).limit == 600

    mounts = [tmp_path / name for name in ("small", "the large", "the largest, but no disk")]
    for mount in mounts:
        mount.mkdir()
    monkeypatch.setattr(cache, "SCRATCH_MOUNTS", mounts)
    monkeypatch.setattr("os.path.ismount", lambda path: path in mounts[:2])
    assert cache.blocks_folder() == cache_home() / "blocks"
    monkeypatch.delenv("COUPLFORMER_CACHE")
    assert cache.blocks_folder().parents[1] == mounts[1]


def test_an_epoch_on_s3_outlives_a_spell_of_503(many, monkeypatch, caplog):
    with as_bucket(many, monkeypatch) as (server, uri):
        batches = TrainingBatches(PreparedSet(uri).split("train"), TRANSFORM, 24, 0).between(0, 20)
        server.failures = 300  # about 20 for each thread
        assert torch.equal(torch.cat([batch["images"] for batch in batches]), epochs(many))
    assert server.failures <= 0 and "is failing; trying again for up to 5 minutes" in caplog.text


@pytest.mark.parametrize(
    ("message", "has_answered", "is_patient"),
    [
        ("AWS Error SLOW_DOWN during GetObject operation", False, True),
        ("AWS Error NETWORK_CONNECTION during HeadObject operation", True, True),
        ("AWS Error NETWORK_CONNECTION during HeadObject operation", False, False),
        ("AWS Error ACCESS_DENIED during HeadObject operation", True, False),
    ],
)
def test_pauses_grow_with_jitter_for_minutes_unless_the_request_is_wrong(
    monkeypatch, message, has_answered, is_patient
):
    def fail():
        raise OSError(message)

    monkeypatch.undo()
    pauses = []
    monkeypatch.setattr("tenacity.time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    monkeypatch.setattr(retries, "_has_answered", {"s3://bucket"} if has_answered else set())
    monkeypatch.setattr(retries, "_warned_at", {})
    with pytest.raises(UnreachableError, match=f"cannot reach s3://bucket/key: {message}"):
        retries.retried(
            fail, "s3://bucket/key", SimpleNamespace(wait=lambda timeout: pauses.append(timeout), is_set=bool)
        )
    assert 300 <= sum(pauses) <= 315 if is_patient else sum(pauses) < 3
    assert len(set(pauses)) == len(pauses) and pauses[0] < 0.5 and max(pauses) <= 15


def test_a_read_that_is_abandoned_stops_retrying(shards):
    with web_server(shards) as server:
        file = RemoteFile(Location.of(server.url) / "train-000001.tar", abandoned := threading.Event())
        server.failures = 9999
        abandoned.set()
        with pytest.raises(UnreachableError):
            file.read_range(0, 9)
        assert server.failures == 9998


def test_only_known_schemes_are_opened():
    assert Location.of("pipe:touch ran").is_local
    with pytest.raises(DataError, match="use a local path or one of s3://"):
        Location.of("ftp://127.0.0.1/set")
