"""A saved model as an MLflow model that takes raw image files, and works where this project is not installed."""

import importlib.metadata
import shutil
import tempfile
import warnings
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import ColSpec, Schema

import couplformer
from couplformer.saved import CONFIG, WEIGHTS, ModelConfig
from couplformer.tasks.definition import TaskDefinition
from couplformer.tasks.registry import definition_named
from data_prep import images
from data_prep.files import Location
from pipelines.runtime.storage.model_folders import config_in
from pipelines.runtime.tracking import serving

LOADER = "couplformer_serving"
REQUIREMENTS = ("torch", "torchvision", "timm", "safetensors", "pillow", "numpy", "pandas")
FULL_DEPTH_REQUIREMENTS = ("tifffile", "imagecodecs")


def write_mlflow_model(model: Location, target: Path) -> None:
    """Write an MLflow model that is also an ordinary model folder. It holds source files and weights, and no pickle."""
    config = config_in(model)
    definition = definition_named(config.task)
    needed = [*REQUIREMENTS, *definition.requirements, *(FULL_DEPTH_REQUIREMENTS if config.preprocessing.depth else ())]
    versions = {name: importlib.metadata.version(name).partition("+")[0] for name in needed}
    # MLflow asks for an input example, which it would run; the signature says all that there is to know.
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        _copy_code(definition, Path(scratch))
        mlflow.pyfunc.save_model(
            target,
            loader_module=LOADER,
            code_paths=list(map(str, Path(scratch).iterdir())),
            signature=_signature(definition, config),
            pip_requirements=[f"{name}=={version}" for name, version in versions.items()],
        )
    for name in (WEIGHTS, CONFIG):
        (target / name).write_bytes((model / name).read())


def _copy_code(definition: TaskDefinition, folder: Path) -> None:
    package = folder / "couplformer"
    shutil.copytree(Path(couplformer.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(serving.__file__, folder / f"{LOADER}.py")
    # The decoder goes inside the copied package, since `data_prep` is too common a name to bring along.
    shutil.copy(images.__file__, package / "images.py")
    importer = package / "prediction/pictures.py"
    importer.write_bytes(importer.read_bytes().replace(b"from data_prep import", b"from couplformer import"))
    if definition.source:
        (folder / f"{serving.CARRIED_TASK}.py").write_bytes(definition.source.encode())


def _signature(definition: TaskDefinition, config: ModelConfig) -> ModelSignature:
    """Describe the answers and the parameters, but not the input.

    MLflow enforces an input's schema, and under each one it refuses some of its own request forms. Under `binary` it
    also refuses a whole batch for one text that is not base64.
    """
    line = serving.example_line(definition.answerer, config)
    example = infer_signature(None, pd.DataFrame([line]), serving.default_params(definition.answerer, config) or None)
    columns = [ColSpec(column.type, column.name, required=False) for column in example.outputs.inputs]
    return ModelSignature(None, Schema(columns), example.params)
