"""Telling faults apart, without Ray. The messages are the libraries' own."""

import errno

import pytest
import torch

from data_prep.errors import UnreachableError
from pipelines.runtime.cluster import faults
from pipelines.runtime.cluster.faults import PeerLostError, WorkerLostError
from pipelines.runtime.errors import UsageError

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
