"""Keeping the best model, and stopping early."""

import pytest
import torch
from training import Noise, Record, fit, make_trainer


def scripted(values, **settings):
    trainer = make_trainer(epochs=len(values), keep_best="made_up", **settings)
    trainer.probe = lambda _: {"made_up": values[trainer.step // Noise.steps_per_epoch - 1], "eval_loss": 1}
    return trainer


@pytest.mark.parametrize("mode, sign", [("auto", 1), ("min", -1)])
@pytest.mark.parametrize("resumed_at", [4, 12, 16])
def test_the_best_model_and_the_patience_survive_a_restart(mode, sign, resumed_at):
    values = [sign * value for value in (1, 3, 3, float("nan"), 9, 9)]
    straight, resumed, at_best = (scripted(values, patience=2, best_mode=mode) for _ in range(3))
    record = fit(straight)
    resumed.restore(record.states[resumed_at])
    resumed.fit(Noise(), None, Record())
    at_best.restore(record.states[8])
    for trainer in (straight, resumed):
        assert (trainer.step, trainer.best.step, trainer.is_out_of_patience) == (16, 8, True)
        torch.testing.assert_close(trainer.best.weights, dict(at_best.model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("resumed_at", [4, 8, 12])
def test_of_equal_scores_the_lower_loss_wins_but_buys_no_patience(resumed_at):
    losses = [0.9, 0.5, 0.7, 0.6, 0.1]
    straight, resumed = (scripted(losses, patience=3) for _ in range(2))
    for trainer in (straight, resumed):
        trainer.probe = lambda model, loss=trainer.probe: {"made_up": 1, "eval_loss": loss(model)["made_up"]}
    resumed.restore(fit(straight).states[resumed_at])
    resumed.fit(Noise(), None, Record())
    assert [(trainer.step, trainer.best.step) for trainer in (straight, resumed)] == [(16, 8)] * 2
