"""Which images a model was trained on, so that a score on them is never taken for a score on new ones.

A model's `config.json` lists them as `trained_on`: base64 of their `RECORD`s.
"""

import base64
from collections.abc import Iterable

import numpy as np

from couplformer.saved import ModelConfig
from data_prep.dataset import Samples
from data_prep.holdout import content_ids, exact_ids

SEEN = "seen_in_training"  # among a model's scores, the number of such images; left out if there are none
RECORD = np.dtype([("id", "<u8"), ("adler32", "<u4")])


def trained_on(samples: Samples, ancestors: Iterable[ModelConfig]) -> str:
    """List a training split's images together with those of the models that the run learns from."""
    records = np.concatenate([_of_samples(samples), *(_listed(one.trained_on) for one in ancestors)])
    _, once = np.unique(exact_ids(records["id"], records["adler32"]), return_index=True)
    return base64.b64encode(records[once].tobytes()).decode()


def count_seen(samples: Samples, listed: str | None) -> int:
    return _count_among(_of_samples(samples), _listed(listed))


def holds_most(samples: Samples, listed: str | None) -> bool:
    """Tell whether most of the listed images are among the samples."""
    records = _listed(listed)
    return 2 * _count_among(records, _of_samples(samples)) > len(records)


def seen_sentence(seen: int, count: int) -> str:
    return (
        f"{seen} of the {count} scored images were trained on, by this model or by one that it learned from, "
        "so the score overstates how it will do on new images"
    )


def _count_among(these: np.ndarray, those: np.ndarray) -> int:
    """Where either side lacks the second checksum, the first one decides."""
    found = np.isin(exact_ids(these["id"], these["adler32"]), exact_ids(those["id"], those["adler32"]))
    found |= np.isin(these["id"], those["id"][those["adler32"] == 0])
    found |= (these["adler32"] == 0) & np.isin(these["id"], those["id"])
    return int(found.sum())


def _of_samples(samples: Samples) -> np.ndarray:
    records = np.empty(len(samples), RECORD)
    records["id"] = content_ids(samples.size, samples.crc32)
    records["adler32"] = samples.adler32
    return records


def _listed(listed: str | None) -> np.ndarray:
    return np.frombuffer(base64.b64decode(listed or ""), RECORD)
