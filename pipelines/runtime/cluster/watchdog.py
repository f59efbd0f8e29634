"""The driver's reading of the heartbeats: it shows the ranks' warnings, and names the rank that has hung."""

import logging
import time
from collections.abc import Iterable

from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.cluster.heartbeat import BEAT_SECONDS, Heartbeat
from pipelines.runtime.console.output import first_names

log = logging.getLogger(__name__)

START_MINUTES = 30  # the least time for a first step, which may include compiling
MOST_WARNINGS = 100
MOST_NAMED = 4


class WarningsOnce:
    """Shows each of the workers' warnings once, since they all tend to say the same."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, who: str, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self._shown and len(self._shown) < MOST_WARNINGS:
                self._shown.add(text)
                log.warning("%s: %s", who, text)
                if len(self._shown) == MOST_WARNINGS:
                    log.warning("The workers' further warnings are not shown")


class Watchdog:
    """Its clock is the sum of the times that `hear` is told, so that a suspended driver blames no one."""

    def __init__(self, hang_minutes: float | None) -> None:
        self.hang_minutes = hang_minutes
        self.latest: dict[int, Heartbeat] = {}
        self.verdict: str | None = None
        self._heard_at: dict[int, float] = {}
        self._now = 0.0
        self._moved_at = 0.0
        self._warnings = WarningsOnce()

    def watch(self, arrivals: Iterable[list[Heartbeat]]) -> None:
        """Hear the heartbeats until they end, and raise if the ranks hang."""
        heard_at = time.monotonic()
        for heartbeats in arrivals:
            # A longer gap means that this process was suspended, perhaps with the ranks.
            self.hear(heartbeats, min(time.monotonic() - heard_at, BEAT_SECONDS))
            heard_at = time.monotonic()
            if self.finds_hang():
                raise WorkerLostError(self.verdict)

    def hear(self, heartbeats: Iterable[Heartbeat], seconds: float) -> None:
        """Take in what has arrived in the last `seconds`."""
        self._now += seconds
        for beat in heartbeats:
            if beat.rank not in self.latest or beat.beats != self.latest[beat.rank].beats:
                self._moved_at = self._now
            self.latest[beat.rank] = beat
            self._heard_at[beat.rank] = self._now
            self._warnings.show(f"rank {beat.rank} on {beat.host}", beat.warnings)

    def finds_hang(self) -> bool:
        """Tell whether no rank has finished a batch for too long. If so, `verdict` says which one is to blame."""
        ranks = [beat for _, beat in sorted(self.latest.items()) if not beat.has_ended]
        if self.hang_minutes is None or not ranks:
            return False
        has_started = any(beat.step for beat in ranks)
        minutes = self.hang_minutes if has_started else max(self.hang_minutes, START_MINUTES)
        if self._now - self._moved_at < 60 * minutes:
            return False
        limit = f"No rank finished a batch in {minutes:g} minutes; ray.hang_minutes sets this limit."
        self.verdict = f"{self._blame(ranks, 60 * minutes)}\n{limit}"
        return True

    def _blame(self, ranks: list[Heartbeat], seconds: float) -> str:
        silence = max(seconds / 2, 2 * BEAT_SECONDS)
        if silent := [beat for beat in ranks if self._now - self._heard_at[beat.rank] > silence]:
            return f"{_named(silent)} stopped answering, and was last heard {_when(silent[0])}"
        # A GPU's host runs ahead of it, so the other ranks may have gone on to a later step before they stopped.
        step = min(beat.step for beat in ranks)
        behind = [beat for beat in ranks if beat.step == step]
        hung = [beat for beat in behind if not beat.is_waiting] or behind
        if len(ranks) > 1 and len(hung) == len(ranks):
            cause = "the network or a GPU" if hung[0].is_waiting else "something that they share"
            return f"all {len(ranks)} ranks hung {_when(hung[0])}, which points to {cause}, in {hung[0].place}"
        return f"{_named(hung)} hung {_when(hung[0])}, in {hung[0].place}"


def _named(ranks: list[Heartbeat]) -> str:
    return first_names([str(beat) for beat in ranks], MOST_NAMED)


def _when(beat: Heartbeat) -> str:
    return f"after step {beat.step}" if beat.step else "before a first step"
