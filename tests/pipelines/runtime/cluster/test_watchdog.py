"""What the driver learns from its workers' heartbeats: hangs and warnings."""

import logging
import threading
import warnings

import pytest

from pipelines.runtime.cluster import heartbeat
from pipelines.runtime.cluster.heartbeat import Heartbeat
from pipelines.runtime.cluster.watchdog import Watchdog


def beat(rank, step=5, is_waiting=True, beats=9, **more):
    return Heartbeat(rank, f"node{rank}", 100 + rank, beats, step, f"place{rank}", is_waiting, **more)


@pytest.mark.parametrize(
    ("first", "later", "verdict"),
    [
        (
            [],
            [beat(0), beat(1, is_waiting=False), beat(2)],
            "rank 1 (process 101 on node1) hung after step 5, in place1",
        ),
        # On GPUs the others run ahead, and stop wherever they next wait for their device.
        ([], [beat(0, 7, False), beat(1, 7, False), beat(2)], "rank 2 (process 102 on node2) hung"),
        ([beat(1)], [beat(0), beat(2)], "rank 1 (process 101 on node1) stopped answering"),
        ([beat(1, has_ended=True)], [beat(0, is_waiting=False)], "rank 0 (process 100 on node0) hung"),
        ([], [beat(0), beat(1)], "all 2 ranks hung after step 5, which points to the network or a GPU"),
    ],
)
def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for(first, later, verdict):
    watchdog = Watchdog(hang_minutes=1)
    watchdog.hear(first + later, 1)
    watchdog.hear(later, 59)
    assert not watchdog.finds_hang()
    watchdog.hear(later, 1)
    assert watchdog.finds_hang() and watchdog.verdict.startswith(verdict)


def test_a_long_evaluation_on_one_rank_or_a_slow_first_step_is_no_hang():
    scoring, starting = Watchdog(1), Watchdog(1)
    for minute in range(29):
        scoring.hear([beat(0), beat(1, beats=minute)], 60)
        starting.hear([beat(0, step=0)], 60)
        assert not scoring.finds_hang() and not starting.finds_hang()
    starting.hear([beat(0, step=0)], 120)
    assert starting.finds_hang() and "before a first step" in starting.verdict


def test_a_ranks_warnings_and_place_reach_the_driver_once(caplog, monkeypatch, recwarn):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    sent, seen = [], threading.Event()

    def send(one):
        sent.append(one)
        if one.place.startswith("stuck ("):
            seen.set()

    def stuck():
        assert seen.wait(60)

    with heartbeat.as_rank(1, send):
        stuck()
        for _ in range(2):
            logging.getLogger("couplformer.some").warning("%d kernels are missing", 3)
        warnings.warn("from a user's attention", stacklevel=1)
        warnings.warn("for its authors", FutureWarning, stacklevel=1)
    caplog.clear()
    Watchdog(None).hear(sent, 1)
    assert [text.partition(": ")[2] for text in caplog.messages] == ["3 kernels are missing", "from a user's attention"]
    assert caplog.messages[0].startswith("rank 1 on ") and sent[-1].has_ended
