"""The environment variables that a process on another node needs to work as this one does. It inherits none."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import cloudpickle  # unlike pickle, it takes a task that a script defines

T = TypeVar("T")

USERS_HOME = "COUPLFORMER_USERS_HOME"
# PyTorch reads some of these as it is imported or as the ranks connect, which is before a rank runs any of our code.
READ_AT_START = (
    "NCCL_",
    "TORCH_NCCL_",
    "TORCH_CUDNN_",
    "FI_",  # libfabric, for AWS's EFA
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "TORCH_DISTRIBUTED_DEBUG",
    "CUDA_LAUNCH_BLOCKING",
    "CUBLAS_WORKSPACE_CONFIG",
)
# These describe one machine, so a node that has a value of its own keeps it.
CACHES = ("COUPLFORMER_CACHE", "HF_HOME", "HF_HUB_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME")
PER_NODE = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", *CACHES)
CARRIED = (
    *READ_AT_START,
    "COUPLFORMER_",
    "TRITON_",
    "TORCHINDUCTOR_",
    "HF_",
    "MLFLOW_",
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_EC2_METADATA_DISABLED",
    "STORAGE_EMULATOR_HOST",
    "DATABRICKS_",
    "RAY_TRAIN_",
)


class Portable(Generic[T]):
    """A function that another process can call with this one's variables. They include secrets, so never store it.

    The function stays pickled until the variables are set, since libraries read them as they are imported.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self.variables = _carried_variables()
        self.pickled = cloudpickle.dumps(function)

    def __call__(self, *arguments: Any) -> T:
        for name, value in self.variables.items():
            if name not in PER_NODE or name not in os.environ:
                os.environ[name] = value
        if home := os.environ.get(USERS_HOME):  # a private cluster's processes were started with a scratch one
            os.environ["HOME"] = home
        return pickle.loads(self.pickled)(*arguments)


def _carried_variables() -> dict[str, str]:
    carried = {name: value for name, value in os.environ.items() if name.startswith(CARRIED)}
    for name in filter(carried.get, CACHES):
        carried[name] = os.path.abspath(os.path.expanduser(carried[name]))  # a worker runs in another folder
        # PyTorch puts its default into the environment, and another node may have another temporary folder.
        if carried[name].startswith(os.path.join(tempfile.gettempdir(), "torchinductor_")):
            del carried[name]
    return carried


def start_variables() -> dict[str, str]:
    """Select the variables that a rank's process must start with. The dashboard shows them, so none is a secret."""
    return {
        name: value for name, value in os.environ.items() if name.startswith(READ_AT_START) and name not in PER_NODE
    }


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
