"""A seeded, stratified hold-out that keeps groups whole."""

from collections.abc import Sequence

import numpy as np

USUAL_HOLDOUT = 0.1


def choose_holdout(labels: np.ndarray, groups: Sequence[str | None], fraction: float, seed: int) -> np.ndarray:
    """Return a mask that is true for about `fraction` of each class.

    The samples of one group stay together, and no class is taken whole.
    """
    units: dict[str | int, list[int]] = {}
    for sample, group in enumerate(groups):
        units.setdefault(group or sample, []).append(sample)
    members = list(units.values())
    label_of = labels.tolist()
    totals = np.bincount(labels).tolist()
    wanted = [max(1, round(total * fraction)) if fraction else 0 for total in totals]
    taken = [0] * len(totals)
    held = np.zeros(len(labels), dtype=bool)

    def try_to_take(unit: list[int], only_if_closer: bool) -> None:
        counts: dict[int, int] = {}
        for sample in unit:
            counts[label_of[sample]] = counts.get(label_of[sample], 0) + 1
        if any(taken[label] + count >= totals[label] for label, count in counts.items()):
            return
        if only_if_closer:
            gain = sum(abs(wanted[c] - taken[c]) - abs(wanted[c] - taken[c] - count) for c, count in counts.items())
            is_wanted = gain > 0
        else:
            is_wanted = any(wanted[label] and not taken[label] for label in counts)
        if is_wanted:
            held[unit] = True
            for label, count in counts.items():
                taken[label] += count

    shuffled = [members[number] for number in np.random.default_rng(seed).permutation(len(members))]
    for unit in shuffled:
        try_to_take(unit, only_if_closer=True)
    if not all(taken):  # a class whose groups are all too large still gets its smallest one
        for unit in sorted(shuffled, key=len):
            try_to_take(unit, only_if_closer=False)
    return held
