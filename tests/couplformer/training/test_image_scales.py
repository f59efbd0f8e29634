import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from training import fit, make_trainer

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.normalise import Normalise
from couplformer.training.image_scales import scale_at, shrunken


@given(st.integers(1, 100), st.integers(1, 500))
def test_the_scales_come_in_order_and_share_the_steps_equally(count, steps):
    found = [scale_at(range(count), step, steps) for step in range(steps)]
    assert found == sorted(found) and np.ptp(np.bincount(found, minlength=count)) <= 1


@pytest.mark.parametrize("channels", [1, 3])
def test_a_small_image_is_normalised_as_the_whole_one_is(channels):
    normalise = Normalise(Preprocessing((12, 20), (0.2, 0.4, 0.6)[:channels], (0.1, 0.2, 0.3)[:channels]))
    images = torch.randint(256, (2, 12, 20, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(normalise(images), (9, 15), mode="bilinear", antialias=True)
    torch.testing.assert_close(normalise(shrunken(images, 0.75)), expected)


def test_training_sees_each_size_in_turn_and_scoring_only_the_whole_one():
    trainer = make_trainer(image_scales=[0.5, 0.01, 1])
    sides = {True: [], False: []}
    trainer.model.register_forward_pre_hook(lambda model, inputs: sides[model.training].append(inputs[0].shape[3]))
    fit(trainer)
    assert list(dict.fromkeys(sides[True])) == [4, 1, 8] and set(sides[False]) == {8}


def test_a_continued_run_takes_up_the_sizes_where_it_left_them():
    whole, continued = (make_trainer(epochs=3, image_scales=[0.5, 1]) for _ in range(2))
    states = fit(whole).states
    continued.restore(states[min(states)])
    fit(continued)
    torch.testing.assert_close(continued.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
