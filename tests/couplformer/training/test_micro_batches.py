"""The search for the largest micro-batch that fits."""

import pytest
import torch
from training import Noise, make_trainer

from couplformer.training.micro_batches import largest_fitting


@pytest.mark.parametrize(("room", "best"), [(10**6, 500), (3000, 222), (1500, 55), (900, 1)])
def test_the_search_comes_close_and_never_tries_far_too_much(room, best):
    def bytes_for(size):
        assert 1000 + 9 * size <= 1.25 * room
        return 1000 + 9 * size

    assert 0.9 * best <= largest_fitting(500, room, bytes_for) <= best


def test_a_rehearsal_leaves_the_model_as_it_was():
    trainer, untouched = (make_trainer({"stem": "pooled"}) for _ in range(2))
    trainer.rehearse(next(Noise().between(0, 1)))
    torch.testing.assert_close(trainer.model.state_dict(), untouched.model.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
