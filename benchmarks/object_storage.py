"""Streaming ImageNet-sized images from S3, with a cache that is a tenth of the set.

    python benchmarks/object_storage.py photographs/ scratch/

The server is on loopback. It speaks the part of S3 that a reader uses, and delays each answer by 30 ms.
`epoch` reads an epoch from it and from the local disk, for a stand-in GPU that takes `--pace` images/s.
`outage` trains a small model while the server answers `503 SlowDown` for two minutes.
"""

import argparse
import contextlib
import http.server
import json
import multiprocessing
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from feeding import BATCH, cpu_seconds, kits
from large_set import large_set

from couplformer.hardware import keep_freed_memory
from data_prep.dataset import PreparedSet
from data_prep.loader import LoaderOptions
from data_prep.read_ahead import fitting_window

DELAY = 0.03
OUTAGE_SECONDS = 120
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
FORK = multiprocessing.get_context("fork")
COUNTS = {name: FORK.Value("q") for name in ("requests", "bytes", "refused")}
FAILS_AT_BYTES = FORK.Value("d", float("inf"))


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    root = Path()
    failing_until = 0.0

    def do_GET(self) -> None:
        time.sleep(DELAY)
        count("requests", 1)
        if COUNTS["bytes"].value >= FAILS_AT_BYTES.value:
            FAILS_AT_BYTES.value = float("inf")
            Handler.failing_until = time.monotonic() + OUTAGE_SECONDS
        if time.monotonic() < self.failing_until:
            count("refused", 1)
            self.answer(503, len(SLOW_DOWN))
            self.wfile.write(SLOW_DOWN if self.command == "GET" else b"")
        elif not (file := self.root / self.path.lstrip("/")).is_file():
            self.answer(404, 0)
        else:
            size = file.stat().st_size
            wanted = re.findall(r"\d+", self.headers.get("Range", ""))
            first, last = map(int, wanted or (0, size - 1))
            self.answer(206 if wanted else 200, last + 1 - first, f"bytes {first}-{last}/{size}" if wanted else None)
            if self.command == "GET":
                with open(file, "rb") as opened:
                    count("bytes", self.connection.sendfile(opened, first, last + 1 - first))

    do_HEAD = do_GET

    def answer(self, status: int, length: int, content_range: str | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def count(name: str, more: int) -> None:
    with COUNTS[name].get_lock():
        COUNTS[name].value += more


@contextlib.contextmanager
def s3_server(root: Path) -> Iterator[None]:
    """Serve each folder of `root` as a bucket, from a process of its own."""
    Handler.root = root
    http.server.ThreadingHTTPServer.request_queue_size = 128
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        os.environ["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{server.server_port}"
        os.environ |= {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "key", "AWS_EC2_METADATA_DISABLED": "true"}
        process = FORK.Process(target=server.serve_forever)
        process.start()
        try:
            yield
        finally:
            process.kill()


def start_afresh() -> None:
    shutil.rmtree(Path(os.environ["COUPLFORMER_CACHE"], "blocks"), ignore_errors=True)
    for value in COUNTS.values():
        value.value = 0


def epoch(place: str | Path, cache_bytes: int, window: int | None, pace: float) -> dict[str, float]:
    """Read one epoch with an empty cache. The wait for the first batch counts."""
    start_afresh()
    samples = PreparedSet(place).split("train")
    # Without a loader process: starting one would be most of so short an epoch.
    batches = kits(samples, LoaderOptions(cache_bytes=cache_bytes), window)
    started, cpu = time.perf_counter(), cpu_seconds()
    busy_until = 0.0
    for _ in batches.between(0, batches.steps_per_epoch):
        time.sleep(max(0, busy_until - time.perf_counter()))  # the GPU is still at the step before
        busy_until = time.perf_counter() + BATCH / pace
    images = batches.steps_per_epoch * BATCH
    return {
        "images_per_second": images / (busy_until - started),
        "cpu_us": 1e6 * (cpu_seconds() - cpu) / images,
        "requests_per_sample": COUNTS["requests"].value / images,
        "bytes_per_sample": COUNTS["bytes"].value / images,
    }


def outage(folder: Path, cache_bytes: int, window: int) -> dict[str, Any]:
    """Train from the local disk, and from the server with an outage in mid-run. Compare the models."""
    from pipelines.runtime.config.loading import load_recipe
    from pipelines.runtime.training.driver import run_training
    from pipelines.runtime.training.worker import train_worker

    start_afresh()
    shutil.rmtree(storage := folder.parent / "runs", ignore_errors=True)
    keys = [f"storage={storage}", f"data.cache_gb={cache_bytes / 2**30}", f"data.shuffle_window={window}"]
    keys += ["data.image_size=32", "augment.crop=resized", "data.decode=device", "data.loader_workers=0"]
    keys += ["model.dim=16", "train.batch_size=64", "train.max_steps=48"]
    seconds = {}
    for name, place in (("local", folder), ("remote", f"s3://{folder.name}")):
        FAILS_AT_BYTES.value = 256 << 20
        started = time.perf_counter()
        recipe = load_recipe("quickstart", [*keys, f"name={name}", f"data.path={place}"])
        run_training(recipe, lambda plan, step: train_worker(plan, step, "cpu", 1))
        seconds[f"{name}_seconds"] = round(time.perf_counter() - started)
    local, remote = ((storage / name / "model/model.safetensors").read_bytes() for name in ("local", "remote"))
    return seconds | {"requests_refused": COUNTS["refused"].value, "same_weights": local == remote}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photographs", type=Path, help="class folders of JPEGs of ImageNet's size")
    parser.add_argument("scratch", type=Path, help="a folder for the shards, the cache and object_storage.json")
    parser.add_argument("--only", choices=["epoch", "outage"])
    parser.add_argument("--shards", type=int, default=32)
    parser.add_argument("--window", type=int, help="data.shuffle_window; 0 for none (default: as a run chooses it)")
    parser.add_argument("--pace", type=float, default=500)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    scratch = options.scratch.absolute()
    os.environ["COUPLFORMER_CACHE"] = str(scratch / "cache")
    torch.set_num_threads(1)
    keep_freed_memory()
    folder = large_set(options.photographs, scratch, options.shards)
    cache_bytes = sum(file.stat().st_size for file in folder.glob("*.tar")) // 10
    with s3_server(scratch):
        if options.window is None:
            options.window = fitting_window(PreparedSet(f"s3://{folder.name}").split("train"), cache_bytes)
        for _ in range(options.rounds if options.only != "outage" else 0):
            local, remote = (
                epoch(place, cache_bytes, options.window or None, options.pace)
                for place in (folder, f"s3://{folder.name}")
            )
            measured = remote | {f"local_{name}": local[name] for name in ("images_per_second", "cpu_us")}
            measured["window"] = options.window or 0
            measured["share_of_local_speed"] = remote["images_per_second"] / local["images_per_second"]
            print(json.dumps({name: round(value, 4) for name, value in measured.items()}), flush=True)
            (scratch / "object_storage.json").write_text(json.dumps(measured, indent=2))
        if options.only != "epoch":
            print(json.dumps(outage(folder, cache_bytes, options.window)))


if __name__ == "__main__":
    main()
