"""A saved model as an MLflow model that takes raw image files, and works where this project is not installed."""

import importlib.metadata
import shutil
import tempfile
import warnings
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

import couplformer
from couplformer.saved import CONFIG, WEIGHTS, ModelConfig
from data_prep import images
from data_prep.files import Location
from pipelines.runtime.tracking import serving

LOADER = "couplformer_serving"


def write_mlflow_model(model: Location, target: Path) -> None:
    """Write an MLflow model that is also an ordinary model folder. It holds source files and weights, and no pickle."""
    config = ModelConfig.from_json((model / CONFIG).read(), model / CONFIG)
    server = serving.server_for(config)
    needed = [*server.requirements, *(server.full_depth_requirements if config.preprocessing.depth else ())]
    versions = {name: importlib.metadata.version(name).partition("+")[0] for name in needed}
    # MLflow asks for an input example, which it would run; the signature says all that there is to know.
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        package = Path(couplformer.__file__).parent
        code = [shutil.copytree(package, f"{scratch}/couplformer", ignore=shutil.ignore_patterns("__pycache__"))]
        for module, name in ((serving, LOADER), (images, serving.DECODER)):
            code.append(shutil.copy(str(module.__file__), f"{scratch}/{name}.py"))
        mlflow.pyfunc.save_model(
            target,
            loader_module=LOADER,
            code_paths=code,
            signature=ModelSignature(
                Schema([ColSpec("binary")]),
                Schema([ColSpec(kind, name) for name, kind in server.columns(config).items()]),
            ),
            pip_requirements=[f"{name}=={version}" for name, version in versions.items()],
        )
    for name in (WEIGHTS, CONFIG):
        (target / name).write_bytes((model / name).read())
