"""Checkpoints that are written while training goes on."""

import threading

import pytest
import safetensors.torch
import torch
from training import Noise, Record, make_trainer

from couplformer.training.meter import DivergedError
from couplformer.training.snapshot import DTYPES, SnapshotBuffer


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_snapshot_is_the_file_that_safetensors_would_write(device):
    tensors = {str(dtype): (9 * torch.rand(3, device=device)).to(dtype) for dtype in reversed(DTYPES)}
    tensors |= {"scalar": torch.tensor(7), "empty": torch.zeros(0, 2), "turned é": torch.rand(2, 3, device=device).T}
    buffer = SnapshotBuffer(torch.device(device))
    for given in ({"small": torch.ones(1)}, tensors, {"small": torch.ones(1)}):
        expected = safetensors.torch.save({name: value.contiguous() for name, value in given.items()})
        snapshot = buffer.take(given, {"about": "this"})
        for value in given.values():
            value.zero_()
        ours = safetensors.torch.load(bytes(snapshot.file()))
        torch.testing.assert_close(ours, safetensors.torch.load(expected), rtol=0, atol=0)


def test_training_goes_on_during_a_write_and_does_not_change_what_is_written():
    class Slow(Record):
        def save(self, step, state):
            assert step != 4 or has_gone_on.wait(60), "training waited for the write"
            super().save(step, state)

    has_gone_on, slow = threading.Event(), Slow()
    trainer, prompt = (make_trainer({"stem": "pooled"}, ema=0.9) for _ in range(2))
    trainer.model.register_forward_hook(lambda *_: has_gone_on.set() if trainer.step == 7 else None)
    trainer.fit(Noise(), None, slow)

    def is_written(*_):
        assert prompt.step < 4 or 4 in record.states

    record = Record()
    record.wants_save = lambda: prompt.step == 4  # training waits for a checkpoint that was asked for
    prompt.model.register_forward_pre_hook(is_written)
    prompt.fit(Noise(), None, record)
    assert list(slow.states) == [4, 8] and slow.states == record.states


@pytest.mark.parametrize("failing_step", [4, 8])
def test_a_failed_write_ends_training(failing_step):
    def save(step, state):
        if step == failing_step:
            raise OSError("no room")

    record = Record()
    record.save = save
    with pytest.raises(OSError, match="no room"):
        make_trainer().fit(Noise(), None, record)


def test_weights_that_are_not_finite_are_never_saved():
    trainer, record = make_trainer(), Record()

    def spoil(*_):
        if trainer.step == 7:
            trainer.model.head.bias.data[0] = float("inf")

    trainer.optimizers[0].register_step_post_hook(spoil)
    with pytest.raises(DivergedError, match="the weights stopped being finite at step 8"):
        trainer.fit(Noise(), None, record)
    assert list(record.states) == [4]
