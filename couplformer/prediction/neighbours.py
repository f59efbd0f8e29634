"""What each image's nearest embeddings say about a data set: likely wrong labels, and near-duplicates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

NEIGHBOURS = 10
TEMPERATURE = 0.1  # in cosine distance; the nearest count most, so that a class of three images can hold its own
DUPLICATE_SHARE = 0.25  # of the distance to the farthest of the neighbours
SIMILARITIES_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Neighbours:
    """Each is (images, neighbours), the nearest first."""

    rows: np.ndarray
    distances: np.ndarray  # 1 - cosine


class Doubt(NamedTuple):
    row: int
    support: float  # the neighbours' vote for the image's own label, from 0 to 1
    rival: int | None  # the other label with the largest vote
    rivals_support: float


def nearest_neighbours(embeddings: np.ndarray) -> Neighbours:
    # What all images have in common would make any two look alike.
    points = F.normalize(torch.from_numpy(embeddings - embeddings.mean(0)), dim=1)
    count = min(NEIGHBOURS, len(points) - 1)
    found = []
    for rows in torch.arange(len(points)).split(max(1, SIMILARITIES_AT_ONCE // len(points))):
        similarities = points[rows] @ points.T
        similarities[torch.arange(len(rows)), rows] = -torch.inf
        found.append(similarities.topk(count))
    similarities, rows = map(torch.cat, zip(*found, strict=True))
    return Neighbours(rows.numpy(), (1 - similarities).clamp(min=0).numpy())


def doubtful_labels(neighbours: Neighbours, labels: np.ndarray) -> list[Doubt]:
    """Rank all images by how little their neighbours agree with their label."""
    votes = torch.from_numpy(-neighbours.distances / TEMPERATURE).softmax(1).tolist()
    doubts = []
    for row, (theirs, weights) in enumerate(zip(labels[neighbours.rows].tolist(), votes, strict=True)):
        support: dict[int, float] = {}
        for label, weight in zip(theirs, weights, strict=True):
            support[label] = support.get(label, 0.0) + weight
        own = support.pop(labels[row], 0.0)
        rival = max(support, key=support.__getitem__, default=None)
        doubts.append(Doubt(row, own, rival, max(support.values(), default=0.0)))
    return sorted(doubts, key=lambda doubt: doubt.support - doubt.rivals_support)


def near_duplicates(neighbours: Neighbours) -> list[tuple[int, int, float]]:
    """List the pairs that are far closer than either is to its other neighbours, with their distance, closest first.

    No fixed distance would do: fine-tuning draws a whole class closer together than two copies were before it.
    """
    reach = neighbours.distances[:, -1]
    reach = np.minimum(reach, np.median(reach))  # or the few images of a rare class would pass for copies
    limits = DUPLICATE_SHARE * np.minimum(reach[:, None], reach[neighbours.rows]) + 1e-6
    pairs = {}
    for row, place in zip(*np.nonzero(neighbours.distances <= limits), strict=True):
        first, second = sorted((int(row), int(neighbours.rows[row, place])))
        pairs[first, second] = float(neighbours.distances[row, place])
    return sorted(((*pair, distance) for pair, distance in pairs.items()), key=lambda found: (found[2], found[:2]))
