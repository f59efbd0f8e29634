"""Telling faults apart, blaming hangs and fitting memory, without Ray. The messages are the libraries' own."""

import errno
import json
import logging
import signal
import threading
import warnings

import pytest
import torch
from making import small_recipe, train_here, weights
from servers import wait_until
from training import Noise, make_trainer

from couplformer.training.micro_batches import largest_fitting
from data_prep.errors import UnreachableError
from data_prep.files import Location
from pipelines.runtime.cluster import cards, connection, faults, heartbeat
from pipelines.runtime.cluster.faults import PeerLostError, WorkerLostError
from pipelines.runtime.cluster.heartbeat import Heartbeat
from pipelines.runtime.cluster.watchdog import Watchdog
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage import journal, lease
from pipelines.runtime.storage.checkpoints import Checkpoints
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training import auto_micro_batch
from pipelines.runtime.training.reporter import RunReporter

NCCL = "NCCL error in: NCCLUtils.cpp:94, internal error\n"
SYSTEM = f"{NCCL}ncclSystemError: System call (e.g. socket, malloc) failed.\nLast error:\n"


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        (f"{NCCL}Last error:\nBootstrap : no socket interface found", UsageError, "found\nCheck NCCL_SOCKET_IFNAME"),
        (f"{NCCL}ncclInvalidUsage: invalid usage\nMultiple Ranks are using the same GPU", UsageError, "the same GPU"),
        ("[enforce fail at gloo/transport/tcp/device.cc] Unable to find address for: eth9", UsageError, "eth9"),
        (f"{SYSTEM}Error while creating shared memory segment /dev/shm/nccl-x", UsageError, "Enlarge /dev/shm"),
        (f"{NCCL}Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'", UsageError, "driver"),
        (f"{NCCL}Cuda failure 2 'out of memory'", UsageError, "ran out of memory"),
        ("DataLoader worker (pid 7) is killed by signal: Bus error. ", UsageError, "Enlarge /dev/shm"),
        ("unable to allocate shared memory(shm) for file </torch_7_1_0>: No space left", UsageError, "/dev/shm"),
        ("CUDA error: uncorrectable ECC error encountered\nFor debugging", WorkerLostError, "GPU of rank 3 failed"),
        ("CUDA error: unspecified launch failure", WorkerLostError, "launch failure"),
        ("DataLoader worker (pid(s) 7, 8) exited unexpectedly", WorkerLostError, "loader process of rank 3 died"),
        ("DataLoader worker (pid 7) is killed by signal: Killed. ", WorkerLostError, "data.loader_workers"),
        (f"{SYSTEM}socketStartConnect: Connection timed out", PeerLostError, "Connection timed out"),
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]", PeerLostError, "10.0.0.2"),
        (f"{NCCL}Cuda failure 'device-side assert triggered'", type(None), ""),
        ("Caught KeyError in DataLoader worker process 0.", type(None), ""),
    ],
)
def test_a_fault_is_tried_again_only_if_that_can_help(text, kind, words):
    verdict = faults.diagnose(RuntimeError(text), "rank 3")
    assert type(verdict) is kind and words in str(verdict)


def test_the_cause_is_reported_and_not_the_ranks_that_lost_it():
    errors = [ConnectionResetError("Connection reset by peer"), UnreachableError("s3"), OSError(errno.EIO, "disk")]
    peer, storage, disk = (faults.diagnose(error, "rank 0") for error in errors)
    assert faults.most_telling([peer, storage]) is storage and faults.most_telling([peer, storage, disk]) is errors[2]


@pytest.mark.parametrize(
    ("error", "on_a_gpu", "on_a_cpu"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), True, True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), False, True),
        (MemoryError(), False, True),
        (RuntimeError("Caught AcceleratorError in pin memory thread.\nCUDA error: out of memory"), False, False),
        (MemoryError("Caught MemoryError in DataLoader worker process 0."), False, False),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), False, False),
    ],
)
def test_smaller_micro_batches_are_advised_only_for_the_memory_that_they_fill(error, on_a_gpu, on_a_cpu):
    assert faults.is_short_of_memory(error)
    assert (faults.fewer_images_help(error, True), faults.fewer_images_help(error, False)) == (on_a_gpu, on_a_cpu)


def beat(rank, step=5, is_waiting=True, beats=9, **more):
    return Heartbeat(rank, f"node{rank}", 100 + rank, beats, step, f"place{rank}", is_waiting, **more)


@pytest.mark.parametrize(
    ("first", "later", "verdict"),
    [
        (
            [],
            [beat(0), beat(1, is_waiting=False), beat(2)],
            "rank 1 (process 101 on node1) hung after step 5, in place1",
        ),
        # On GPUs the others run ahead, and stop wherever they next wait for their device.
        ([], [beat(0, 7, False), beat(1, 7, False), beat(2)], "rank 2 (process 102 on node2) hung"),
        ([beat(1)], [beat(0), beat(2)], "rank 1 (process 101 on node1) stopped answering"),
        ([beat(1, has_ended=True)], [beat(0, is_waiting=False)], "rank 0 (process 100 on node0) hung"),
        ([], [beat(0), beat(1)], "all 2 ranks hung after step 5, which points to the network or a GPU"),
    ],
)
def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for(first, later, verdict):
    watchdog = Watchdog(hang_minutes=1)
    watchdog.hear(first + later, 1)
    watchdog.hear(later, 59)
    assert not watchdog.finds_hang()
    watchdog.hear(later, 1)
    assert watchdog.finds_hang() and watchdog.verdict.startswith(verdict)


def test_a_long_evaluation_on_one_rank_or_a_slow_first_step_is_no_hang():
    scoring, starting = Watchdog(1), Watchdog(1)
    for minute in range(29):
        scoring.hear([beat(0), beat(1, beats=minute)], 60)
        starting.hear([beat(0, step=0)], 60)
        assert not scoring.finds_hang() and not starting.finds_hang()
    starting.hear([beat(0, step=0)], 120)
    assert starting.finds_hang() and "before a first step" in starting.verdict


def test_a_ranks_warnings_and_place_reach_the_driver_once(caplog, monkeypatch, recwarn):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    sent, seen = [], threading.Event()

    def send(one):
        sent.append(one)
        if one.place.startswith("stuck ("):
            seen.set()

    def stuck():
        assert seen.wait(60)

    with heartbeat.beating(1, send):
        stuck()
        for _ in range(2):
            logging.getLogger("couplformer.some").warning("%d kernels are missing", 3)
        warnings.warn("from a user's attention", stacklevel=1)
        warnings.warn("for its authors", FutureWarning, stacklevel=1)
    caplog.clear()
    Watchdog(None).hear(sent, 1)
    assert [text.partition(": ")[2] for text in caplog.messages] == ["3 kernels are missing", "from a user's attention"]
    assert caplog.messages[0].startswith("rank 1 on ") and sent[-1].has_ended


def test_variables_reach_the_workers_but_a_node_keeps_its_own_interface(monkeypatch):
    ours = {"NCCL_DEBUG": "INFO", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "NCCL_SOCKET_IFNAME": "eth0"}
    ours |= {"COUPLFORMER_KERNELS": "0", "AWS_SECRET_ACCESS_KEY": "secret"}
    monkeypatch.setattr("os.environ", ours | {"PATH": "/bin"})
    assert list(connection.start_environment()) == ["NCCL_DEBUG", "PYTORCH_CUDA_ALLOC_CONF"]
    carried = connection.carried_environment()
    for own in ({}, {"NCCL_SOCKET_IFNAME": "ib0"}):
        monkeypatch.setattr("os.environ", node := own | {"NCCL_DEBUG": "WARN"})
        connection.enter_task(carried)
        assert node == ours | own


def test_on_macos_ray_gets_lo0_and_no_gpu(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    assert connection.loopback_interface() == "lo0" and connection.usable_gpus() == (0, {})
    assert cards.unsupported_card({"accelerator_type:M3-Max": 1}) == "M3-Max"


def test_steps_and_requests_that_come_during_a_write_belong_to_the_next_checkpoint(tmp_path, monkeypatch):
    run = RunFolder(Location.of(tmp_path))

    def meanwhile(self, *arguments, save=Checkpoints.save):
        run.save_request.write(b"")
        wait_until(reporter.wants_save)
        save(self, *arguments)

    monkeypatch.setattr(Checkpoints, "save", meanwhile)
    with lease.hold(run.location):
        reporter = RunReporter(run, 0, 2)
        for step in (1, 2, 3):
            reporter.log(step, {})
        with reporter.polling():
            reporter.save(2, b"state")
            assert run.save_request.is_file()
    assert [entry["step"] for entry in journal.entries_after(run.location, 0)] == [1, 2, 3]
    journal.rewind(run.location, 2)
    assert [entry["step"] for entry in journal.entries_after(run.location, 0)] == [1, 2]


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
