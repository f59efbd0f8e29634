"""The environment that Ray and its workers get."""

import os
import tempfile

from pipelines.runtime.cluster import cards, connection
from pipelines.runtime.cluster.environment import Portable, start_variables


def test_variables_reach_the_workers_but_a_node_keeps_its_own_interface(monkeypatch):
    ours = {"NCCL_DEBUG": "INFO", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "NCCL_SOCKET_IFNAME": "eth0"}
    ours |= {"COUPLFORMER_KERNELS": "0", "AWS_SECRET_ACCESS_KEY": "secret"}
    monkeypatch.setattr("os.environ", ours | {"PATH": "/bin"})
    assert list(start_variables()) == ["NCCL_DEBUG", "PYTORCH_CUDA_ALLOC_CONF"]
    carried = Portable(dict)
    for own in ({}, {"NCCL_SOCKET_IFNAME": "ib0"}):
        monkeypatch.setattr("os.environ", node := own | {"NCCL_DEBUG": "WARN"})
        carried()
        assert node == ours | own


def test_a_node_keeps_its_own_caches_and_is_not_sent_pytorchs_default(monkeypatch):
    default = os.path.join(tempfile.gettempdir(), "torchinductor_me")
    monkeypatch.setattr("os.environ", {"HF_HOME": "/head", "HF_TOKEN": "secret", "TORCHINDUCTOR_CACHE_DIR": default})
    carried = Portable(dict)
    assert start_variables() == {}
    monkeypatch.setattr("os.environ", node := {"HF_HOME": "/node"})
    carried()
    assert node == {"HF_HOME": "/node", "HF_TOKEN": "secret"}


def test_on_macos_ray_gets_lo0_and_no_gpu(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    assert connection.loopback_interface() == "lo0" and connection.usable_gpus() == (0, {})
    assert cards.unsupported_card({"accelerator_type:M3-Max": 1}) == "M3-Max"
