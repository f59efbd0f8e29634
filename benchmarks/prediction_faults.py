"""`predict` into Parquet on two Ray nodes of this machine. First the command is killed, and later one of the nodes.

python benchmarks/prediction_faults.py runs/quickstart /tmp/prediction --images 100000

It checks that each image has exactly one row, with the answer that one process gives, and prints the memory in use.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

PER_FOLDER = 1000
BROKEN_EVERY = 9973
COMPARED = 500


def make_images(root: Path, count: int) -> list[str]:
    """Write distinct 16 x 16 images, a few of them cut short, and return their paths."""
    files = [f"{root}/{number // PER_FOLDER:04d}/{number}.png" for number in range(count)]
    if Path(files[-1]).is_file():
        return files
    random = np.random.default_rng(0)
    for number, file in enumerate(map(Path, files)):
        file.parent.mkdir(parents=True, exist_ok=True)
        content = io.BytesIO()
        Image.fromarray(random.integers(256, size=(16, 16), dtype=np.uint8)).save(content, "PNG", compress_level=0)
        file.write_bytes(content.getvalue()[: 60 if number % BROKEN_EVERY == 0 else None])
    return files


class Watch:
    """Notes the resident memory of the command and of its workers, by the tenth of the parts that is written."""

    def __init__(self, out: Path, parts: int) -> None:
        self.out = out
        self.parts = parts
        self.peaks: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))

    def until(self, share: float, command: psutil.Popen) -> None:
        while command.poll() is None and (done := len(list(self.out.glob("part-*"))) / self.parts) < share:
            peaks = self.peaks[min(9, int(10 * done))]
            for kind, process in [("command", command), *(("worker", worker) for worker in self.workers())]:
                with contextlib.suppress(psutil.Error):
                    peaks[kind] = max(peaks[kind], process.memory_info().rss >> 20)
            time.sleep(0.5)

    def workers(self) -> list[psutil.Process]:
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "MapWorker" in " ".join(process.cmdline()):
                    found.append(process)
        return found


def main() -> None:
    from clusters import Cluster
    from servers import kill_family

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a classifier's run folder")
    parser.add_argument("scratch", type=Path, help="a folder for the images, which are kept, and for the logs")
    parser.add_argument("--images", type=int, default=100_000)
    options = parser.parse_args()
    images = options.scratch.absolute() / f"images-{options.images}"
    files = make_images(images, options.images)
    scratch = Path(tempfile.mkdtemp(prefix="run-", dir=images.parent))
    out = scratch / "answers.parquet"
    words = ["predict", options.model.absolute(), images, "--out", out, "--batch-size", 250]

    cluster = Cluster(scratch, {"RAY_health_check_failure_threshold": "30"})  # a busy node is not a dead one
    watch = Watch(out, parts=-(-options.images // 1000))
    try:
        cluster.start("--include-dashboard=false")
        watch.until(1 / 3, first := cluster.command(scratch / "first.log", *words))
        print(f"Killing the command, with {len(watch.workers())} workers")
        first.kill()
        first.wait()
        watch.until(2 / 3, second := cluster.command(scratch / "second.log", *words))
        print(f"Killing the second node, with {len(watch.workers())} workers")
        kill_family(cluster.node)
        watch.until(2, second)
    finally:
        cluster.stop()
    print((scratch / "second.log").read_text())
    assert second.returncode == 0
    check(pq.read_table(out).to_pylist(), files, options.model)
    for tenth, peaks in sorted(watch.peaks.items()):
        print(f"from {10 * tenth:2d}%: the command {peaks['command']} MiB, a worker {peaks['worker']} MiB")


def check(rows: list[dict[str, Any]], files: list[str], model: Path) -> None:
    import couplformer

    assert sorted(row["image"] for row in rows) == sorted(files)
    assert {row["image"] for row in rows if row["error"]} == set(files[::BROKEN_EVERY])
    some = [row for row in rows[:: max(1, len(rows) // COMPARED)] if not row["error"]]
    for row, answer in zip(some, couplformer.Predictor(model)([row["image"] for row in some]), strict=True):
        assert abs(row["score"] - answer.score) < 1e-4
    print(f"{len(rows)} rows for {len(files)} images, {len(files[::BROKEN_EVERY])} with an error")
    print(f"{len(some)} answers were computed again in this process, and agree")


if __name__ == "__main__":
    main()
