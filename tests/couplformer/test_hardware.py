import pytest
import torch

from couplformer.hardware import is_out_of_memory, usable_gpus


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_out_of_memory_is_recognised_in_the_libraries_own_words(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize("works", [False, True])
def test_cards_with_too_old_a_driver_are_not_counted(monkeypatch, caplog, works):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: works)
    assert (usable_gpus(), "driver" in caplog.text) == ((8, False) if works else (0, True))
