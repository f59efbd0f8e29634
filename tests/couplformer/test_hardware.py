import pytest
import torch

from couplformer import hardware, precision
from couplformer.hardware import has_kernels_for, is_out_of_memory, usable_gpu_numbers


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
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (9, 0))
    assert (len(usable_gpu_numbers()), "driver" in caplog.text) == ((8, False) if works else (0, True))


@pytest.mark.parametrize(
    ("built", "card", "expected"),
    [
        ("sm_75 sm_80 sm_90", (7, 0), False),
        ("sm_75 sm_80 sm_90", (8, 9), True),
        ("sm_75 sm_80 sm_90", (10, 0), False),
        ("sm_80 sm_100 compute_100", (12, 0), True),
        ("sm_86 sm_100a", (10, 3), False),
        ("sm_86 sm_100a", (8, 0), False),
        ("", (7, 0), True),
    ],
)
def test_which_cards_a_build_of_pytorch_reaches(monkeypatch, built, card, expected):
    monkeypatch.setattr(hardware, "_built_architectures", lambda: built)
    assert has_kernels_for(card) == expected


def test_cards_that_pytorch_was_not_built_for_are_left_out_here_and_in_a_private_ray(monkeypatch, caplog):
    from pipelines.runtime.cluster import connection

    monkeypatch.setattr(hardware, "_built_architectures", lambda: "sm_75 sm_80 sm_90")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: [(8, 0), (7, 0), (9, 0)][gpu.index])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "Tesla V100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    assert usable_gpu_numbers() == [0, 2]
    assert "GPU 1 is left out" in caplog.text and "Tesla V100 (compute capability 7.0)" in caplog.text
    assert connection.usable_gpus() == (2, {"CUDA_VISIBLE_DEVICES": "5,7"})


@pytest.mark.parametrize(
    "turn_on",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'; torch.backends.cudnn.rnn.fp32_precision = 'ieee'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_tf32_is_off_inside_and_back_afterwards_whichever_flags_turned_it_on(turn_on):
    def flags():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    with precision.without_tf32():  # puts this process's flags back
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.fp32_precision = "none"
        try:
            exec(turn_on)
            assert flags() == ("tf32", "tf32")
            with precision.without_tf32():
                assert flags() == ("ieee", "ieee")
            assert flags() == ("tf32", "tf32")
        finally:
            torch.backends.fp32_precision = "none"
