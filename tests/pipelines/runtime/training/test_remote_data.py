"""Training on a set that is larger than the cache."""

import shutil

import pytest
import torch
import yaml
from making import class_folders, small_recipe, train_here, weights
from servers import web_server

from data_prep import read_ahead, remote_shards
from data_prep.preparation import PrepareOptions, prepare


@pytest.mark.slow
def test_by_default_a_tenth_of_the_set_as_cache_costs_two_requests_in_a_hundred_samples(tmp_path, monkeypatch):
    prepare(class_folders(tmp_path / "photos", 1000), tmp_path / "set", PrepareOptions(holdout=0))
    size = sum(file.stat().st_size for file in (tmp_path / "set").glob("*.tar"))
    monkeypatch.setattr(remote_shards, "BLOCK", size // 20)  # as if the images were ImageNet's
    monkeypatch.setattr(read_ahead, "MOST_IN_MEMORY", size // 4)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "key")
    keys = ["train.epochs=1", "train.batch_size=100", "data.holdout=0", "data.loader_workers=0"]
    run = tmp_path / "runs/run"
    with web_server(tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
        train_here(small_recipe("s3://set", run.parent, *keys, f"data.cache_gb={size / 10 / 2**30}"))
        assert len(server.sent) + server.heads <= 60
        window = yaml.safe_load((run / "recipe.yaml").read_text())["data"]["shuffle_window"]
        assert 64 <= window < 1000

        # It keeps its order when it is continued with a cache that holds everything.
        expected = weights(run)
        (run / "result.json").unlink()
        for folder in ("model", "checkpoints"):
            shutil.rmtree(run / folder)
        train_here(small_recipe("s3://set", run.parent, *keys))
    torch.testing.assert_close(weights(run), expected, rtol=0, atol=0)
