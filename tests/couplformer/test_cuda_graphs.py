"""The bookkeeping of recordings, on a stand-in for CUDA that replays a graph by computing it again."""

import contextlib
from unittest.mock import MagicMock

import pytest
import torch

from couplformer import cuda_graphs


@pytest.fixture
def replayer(monkeypatch):
    capturing = []

    def forward(images):
        result = images.flatten(1).sum(1)
        for graph in capturing:
            graph.replay.side_effect = lambda: result.copy_(images.flatten(1).sum(1))
        return result

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        graph.given = pool, stream
        capturing.append(graph)
        yield
        capturing.clear()

    for name in ("device", "stream", "current_stream", "Stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return cuda_graphs.Replayer(forward)


def test_each_call_keeps_its_own_result_in_and_out_of_inference_mode(replayer):
    with torch.inference_mode():
        first = replayer(torch.ones(2, 3))
    second = replayer(2 * torch.ones(2, 3))
    assert first.tolist() == [3, 3] and second.tolist() == [6, 6]
    assert len(replayer.recordings) == 1


def test_recordings_are_limited_and_share_a_pool_and_a_stream(replayer):
    widths = range(1, cuda_graphs.MOST_RECORDINGS + 3)
    assert [replayer(torch.ones(1, width)).item() for width in widths] == list(widths)
    first, *others = (recording.graph for recording in replayer.recordings.values())
    assert [graph.given for graph in others] == [(first.pool(), first.given[1])] * (cuda_graphs.MOST_RECORDINGS - 1)
