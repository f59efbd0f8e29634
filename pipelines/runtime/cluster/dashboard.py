"""Report a run's metrics and checkpoints to Ray Train, for its dashboard.

`ray.train.report` is a barrier of all ranks, and blocks until Ray's controller has polled. So a thread of each rank
calls it, and training never waits.
"""

import contextlib
import json
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import DataError
from data_prep.files import Location

REPORT_SECONDS = 15
LAST_REPORT_SECONDS = 60


@dataclass(frozen=True)
class News:
    metrics: dict[str, float]
    checkpoint: Location | None


@contextlib.contextmanager
def reporting(rank: int, read_news: Callable[[], News | None]) -> Iterator[None]:
    """Report the news, which only the first rank reads, until the block ends. All ranks enter it."""
    import ray.train

    ended = threading.Event()
    # Ray Train's scratch folder is on the driver's node. On any other node, the pointers are ours to remove.
    folder = Path(ray.train.get_context().get_storage().experiment_fs_path)
    is_ours = rank == 0 and not folder.parent.exists()
    thread = threading.Thread(target=_keep_reporting, args=(rank, read_news, ended, folder), daemon=True)
    thread.start()
    try:
        yield
        if rank == 0:  # the other ranks' threads outlive their work, and end on this one's word
            ended.set()
            thread.join(LAST_REPORT_SECONDS)
    finally:
        if is_ours:
            shutil.rmtree(folder.parent, ignore_errors=True)


def _keep_reporting(rank: int, read_news: Callable[[], News | None], ended: threading.Event, folder: Path) -> None:
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    reported = News({}, None)
    is_last = False
    while not is_last:
        news, pointer = reported, None
        if rank == 0:
            is_last = ended.wait(REPORT_SECONDS)
            with contextlib.suppress(OSError, DataError):  # the next round tries again
                latest = read_news() or reported
                if latest.checkpoint and latest.checkpoint != reported.checkpoint:
                    pointer = ray.train.Checkpoint.from_directory(_pointer(latest.checkpoint, folder))
                news = latest
        has_news, is_last = broadcast_from_rank_zero((news != reported, is_last))
        if has_news:
            name = news.checkpoint.name if pointer and news.checkpoint else None
            ray.train.report(news.metrics, pointer, name, ray.train.CheckpointUploadMode.NO_UPLOAD)
        reported = news


def _pointer(checkpoint: Location, folder: Path) -> Path:
    """Ray Train takes only checkpoints in its own folder, so it gets one that says where ours is."""
    pointer = folder / checkpoint.name
    pointer.mkdir(parents=True, exist_ok=True)
    (pointer / "pointer.json").write_text(json.dumps({"uri": checkpoint.uri}))
    return pointer
