"""Runs that go on after a step runs out of memory or loses a loader process."""

import json
import signal

import pytest
import torch
from making import small_recipe, train_here, weights

from pipelines.runtime.cluster.faults import WorkerLostError
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage.checkpoints import Checkpoints
from pipelines.runtime.training import auto_micro_batch


def test_auto_finds_what_fits_keeps_it_on_resume_and_halves_it_if_it_must(shards, tmp_path, monkeypatch, caplog):
    def run(name, *words, fault="cramped"):
        monkeypatch.setenv("FAULT", fault)
        train_here(small_recipe(shards, tmp_path, f"name={name}", "model.attention=paced:Cramped", *words))
        return weights(tmp_path / name)

    def found(name):
        return json.loads((tmp_path / name / "micro_batch.json").read_text())["size"]

    def lost_once(self, step, *arguments, save=Checkpoints.save):
        save(self, step, *arguments)
        if step == 6:
            patch.setattr(auto_micro_batch, "free_host_memory", lambda: 0)  # measuring again would now give 1
            raise WorkerLostError("after an epoch")

    with pytest.raises(UsageError, match="host memory at step 1. Set train.micro_batch_size to auto"):
        run("five")
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", lost_once)
        automatic = run("auto", "train.micro_batch_size=auto")
    assert found("auto") == 5
    torch.testing.assert_close(automatic, run("five", "train.micro_batch_size=5"), rtol=0, atol=0)

    run("later", "train.micro_batch_size=auto", fault="cramped later")
    assert found("later") == 3 and "so the micro-batches shrink to 3; starting again" in caplog.text


@pytest.mark.slow
def test_a_killed_loader_process_costs_only_the_steps_since_the_checkpoint(shards, tmp_path, monkeypatch, caplog):
    words = ["model.attention=paced:LoaderKiller", "data.loader_workers=1"]
    train_here(small_recipe(shards, tmp_path, *words, "name=straight"))
    (once := tmp_path / "once").touch()
    monkeypatch.setenv("FAULT", str(once))
    # An earlier test's loader may have left a handler that would raise the error in this thread too.
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        train_here(small_recipe(shards, tmp_path, *words))
    finally:
        signal.signal(signal.SIGCHLD, handler)
    assert "a loader process of rank 0" in caplog.text and "starting again (1 of 3)" in caplog.text
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), rtol=0, atol=0)
