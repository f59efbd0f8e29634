"""Which images a model was trained on, so that a score on them is never taken for a score on new ones.

A model's `config.json` lists them as `trained_on`: base64 of their sorted 8-byte `content_ids`.
"""

import base64
from collections.abc import Iterable

import numpy as np

from couplformer.saved import ModelConfig
from data_prep.dataset import Samples
from data_prep.holdout import content_ids

SEEN = "seen_in_training"  # among a model's scores, the number of such images; left out if there are none
STORED_TYPE = "<u8"


def trained_on(samples: Samples, ancestors: Iterable[ModelConfig]) -> str:
    """List a training split's images together with those of the models that the run learns from."""
    ids = np.concatenate([content_ids(samples.size, samples.crc32), *(_ids(one.trained_on) for one in ancestors)])
    return base64.b64encode(np.unique(ids).astype(STORED_TYPE).tobytes()).decode()


def count_seen(samples: Samples, listed: str | None) -> int:
    return int(np.isin(content_ids(samples.size, samples.crc32), _ids(listed)).sum())


def holds_most(samples: Samples, listed: str | None) -> bool:
    """Tell whether most of the listed images are among the samples."""
    ids = _ids(listed)
    return 2 * int(np.isin(ids, content_ids(samples.size, samples.crc32)).sum()) > len(ids)


def seen_sentence(seen: int, count: int) -> str:
    return (
        f"{seen} of the {count} scored images were trained on, by this model or by one that it learned from, "
        "so the score overstates how it will do on new images"
    )


def _ids(listed: str | None) -> np.ndarray:
    return np.frombuffer(base64.b64decode(listed or ""), STORED_TYPE)
