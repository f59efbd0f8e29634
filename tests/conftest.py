import collections
import fcntl
import functools
import os
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Set before Ray or MLflow is imported, so that no test reaches beyond this machine.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "COUPLFORMER_STORAGE"):
    os.environ.pop(name, None)

# Triton reads this as it is imported. Without a GPU, its interpreter runs our kernels.
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests run side by side. An idle thread must sleep, and Ray's workers must not give way to every other process.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "RAY_worker_niceness": "0"}

STARTUP = Path(__file__).parent / "support/startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
runpy.run_path(str(STARTUP / "sitecustomize.py"))

TYPICAL_SECONDS = {"faults": 120, "e2e": 60, "slow": 20}

settings.register_profile("quick", deadline=None, derandomize=True, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Put the slowest files first, so that parallel workers end together."""
    seconds = collections.Counter()
    for item in items:
        seconds[item.path] += max((TYPICAL_SECONDS.get(mark.name, 0) for mark in item.iter_markers()), default=0)
    items.sort(key=lambda item: (-seconds[item.path], item.path))


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _built_kernels():
    from couplformer.backends.cpu import library

    # A build is named for its sources, so every run of the tests can share it.
    cache = Path(tempfile.gettempdir()) / f"couplformer-tests-{os.getuid()}"
    (cache / "kernels").mkdir(parents=True, exist_ok=True)
    os.environ["COUPLFORMER_CACHE"] = str(cache)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        library.available()
    return cache / "kernels"


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch, _built_kernels):
    monkeypatch.setenv("COUPLFORMER_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    (cache / "kernels").symlink_to(_built_kernels)


@pytest.fixture(scope="session", autouse=True)
def _one_mlflow_schema(tmp_path_factory):
    """Making MLflow's schema takes seconds. So within this process it is made once, and new stores are copies."""
    try:
        from data_prep.files import Location
        from pipelines.runtime.tracking import client
    except ModuleNotFoundError:  # the kernels' tests also run on a GPU machine that has only PyTorch
        yield
        return

    create = client._create_database
    first = Location.of(tmp_path_factory.mktemp("schema")) / client.DATABASE

    @functools.wraps(create)
    def copy(database):
        if not first.is_file():
            create(first)
        database.write(first.read(), durable=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_create_database", copy)
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Class folders that a model can learn in a few steps."""
    from making import class_folders

    root = tmp_path_factory.mktemp("photos")
    class_folders(root / "train", per_class=16)
    class_folders(root / "test", per_class=5, seed=1)
    return root


@pytest.fixture(scope="session")
def shards(photos, tmp_path_factory):
    from data_prep.preparation import PrepareOptions, prepare

    out = tmp_path_factory.mktemp("shards")
    prepare(photos, out, PrepareOptions(shard_samples=10))
    return out


@pytest.fixture(scope="session")
def finished_run(shards, tmp_path_factory):
    from making import small_recipe, train_here

    storage = tmp_path_factory.mktemp("storage")
    with pytest.MonkeyPatch.context() as patch:  # the first test that asks for it may have a tracking server
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        train_here(small_recipe(shards, storage, "name=done", "train.epochs=4", "mlflow.tags.owner=007"))
    return storage / "done"


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command in this process; returns its status, standard output and standard error."""
    import logging
    import signal

    from pipelines.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    on_sigterm = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_sigterm)
    for package in ("pipelines", "data_prep", "couplformer"):
        logging.getLogger(package).handlers, logging.getLogger(package).propagate = [], True


@pytest.fixture(scope="session")
def s3_endpoint():
    from making import BIN
    from servers import free_port, running

    port = free_port()
    with running([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], port):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The URI of a new bucket on an S3-compatible server."""
    import uuid

    import requests

    for name, value in {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_ENDPOINT_URL": s3_endpoint,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    name = uuid.uuid4().hex
    requests.put(f"{s3_endpoint}/{name}").raise_for_status()
    return f"s3://{name}"
