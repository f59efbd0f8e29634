"""Interleaved timing. A machine's speed drifts, so every call runs in each round, and ratios are per round."""

import time
from collections.abc import Callable

import torch

from couplformer.hardware import is_out_of_memory

SHORTEST_TURN = 0.25  # seconds; a quick call is repeated, which also gives the 95th percentile enough samples

Rounds = list[list[float]]  # the seconds that each call of each round took


def time_in_turn(calls: list[Callable[[], object]], repeats: int, device: torch.device) -> list[Rounds | None]:
    """Time each call in each of `repeats` rounds. None stands for a call that ran out of memory."""
    rounds: list[Rounds | None] = [[] for _ in calls]
    for repeat in range(-1, repeats):  # the first round is a warm-up
        shift = max(0, repeat) % len(calls)  # so that none always follows the same one
        for number in [*range(shift, len(calls)), *range(shift)]:
            if (own := rounds[number]) is None:
                continue
            try:
                turn = [_seconds(calls[number], device)]
                while sum(turn) < SHORTEST_TURN:
                    turn.append(_seconds(calls[number], device))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                rounds[number] = None
                continue
            if repeat >= 0:
                own.append(turn)
    return rounds


def large_product(device: torch.device) -> tuple[Callable[[], object], int]:
    """Make a float32 product big enough to run at the library's best rate. Returns it and its multiply-adds."""
    side = 8192 if device.type == "cuda" else 1536
    left, right, out = (torch.randn(side, side, device=device) for _ in range(3))
    return lambda: torch.mm(left, right, out=out), side**3


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    _synchronise(device)
    started = time.perf_counter()
    call()
    _synchronise(device)
    return time.perf_counter() - started


def _synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
