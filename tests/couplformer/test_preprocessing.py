"""Fitting the whole picture into a model's input."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from making import picture
from PIL import Image

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.normalise import Normalise
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer_settings.training import AugmentSettings

SIDES = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(SIDES, SIDES, st.sampled_from(["pad", "squash"]), st.sampled_from([1, 3]))
def test_training_evaluation_and_prediction_see_the_same_whole_picture(size, given_size, fit, channels):
    preprocessing, image = Preprocessing(size, (0.4,) * channels, (0.2,) * channels, fit=fit), picture(size=given_size)
    for transform in (
        TrainingTransform(AugmentSettings(crop=False, flip=False), preprocessing, 0),
        EvaluationTransform(preprocessing),
    ):
        batch = transform([image], np.zeros(1, np.int64), np.zeros(1, np.int64))
        np.testing.assert_allclose(Normalise(preprocessing)(batch["images"])[0], preprocessing(image), atol=1e-5)


def test_padding_keeps_the_corners_and_the_shape():
    image = Image.new("RGB", (400, 50), "black")
    for left in (0, 392):
        image.paste("white", (left, 0, left + 8, 8))
    seen = Preprocessing((60, 100), (0.4,) * 3, (0.2,) * 3, fit="pad")(image)[0]
    assert np.flatnonzero(np.abs(seen).max(1) > 0.01).tolist() == list(range(24, 36))
    assert seen[24, 0] > 2 and seen[24, 99] > 2
