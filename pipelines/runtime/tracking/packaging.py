"""A saved model as an MLflow model that takes raw image files, and works where this project is not installed."""

import importlib.metadata
import inspect
import shutil
import tempfile
import warnings
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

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
COLUMN_TYPES = {str: "string", float: "double", int: "long", bool: "boolean", bytes: "binary"}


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
    line = serving.example_line(definition.answerer, config)
    options = inspect.signature(couplformer.Predictor).parameters
    defaults = {name: options[name].default for name in definition.answerer.served_options}
    params = [ParamSpec(name, COLUMN_TYPES[type(value)], value) for name, value in defaults.items()]
    columns = [ColSpec(COLUMN_TYPES[type(value)], name) for name, value in line.items()]
    return ModelSignature(Schema([ColSpec("binary")]), Schema(columns), ParamSchema(params) if params else None)
