"""How far this process's training has come. Another thread reads it, to tell a slow rank from a hung one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Pulse(NamedTuple):
    beats: int = 0  # batches trained on or scored
    step: int = 0  # the last one whose gradients this rank has computed; 0 until this process has done one


_latest = Pulse()


def beat(step: int | None = None) -> None:
    global _latest
    _latest = Pulse(_latest.beats + 1, step or _latest.step)


def beating(batches: Iterable[T]) -> Iterator[T]:
    for batch in batches:
        yield batch
        beat()


def latest() -> Pulse:
    return _latest
