"""The stages that are a command with its options as keys: prepare, evaluate, analyze, benchmark and export."""

import argparse
import os
import re
from typing import Any, TypeVar

from couplformer import user_code
from couplformer.benchmark.arguments import fill_defaults
from couplformer.benchmark.cases import Subject
from couplformer.errors import nearest
from data_prep import sources
from data_prep.files import Location
from data_prep.manifest import MANIFEST, Manifest, is_prepared
from pipelines import analyze, benchmark, evaluate, export, prepare
from pipelines.runtime.cluster.capacity import Capacity
from pipelines.runtime.cluster.placement import Placement, place
from pipelines.runtime.config.messages import checked
from pipelines.runtime.console.options import CommandOptions, as_list
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.models import model_and_modes, model_code
from pipelines.runtime.storage.model_folders import config_in, model_fingerprint, saved_at
from pipelines.runtime.tasks.registry import task_named
from pipelines.workflows import inputs
from pipelines.workflows.definition import Workflow
from pipelines.workflows.work import NOTHING, Demand, StageContext, Value, Work

SET_BY_THE_WORKFLOW = ("out", "storage", "overwrite", "no_mlflow", "mlflow_uri", "others", "review", "dry_run")
OPERATIONAL = ("device", "batch_size", "workers", "trust_code")

Options = TypeVar("Options", bound=CommandOptions)


def parse_options(schema: type[Options], settings: dict[str, Any]) -> Options:
    """Check a stage's keys against its command's options. `out` is filled in when the stage runs."""
    known = [key for key in schema.model_fields if key not in SET_BY_THE_WORKFLOW]
    given: dict[str, Any] = {"out": "-"}
    for key, value in settings.items():
        if key not in known:
            raise UsageError(f"{key} is not one of its keys.{nearest(key, known)} They are {', '.join(known)}.")
        if value is None:
            continue
        if schema.model_fields[key].annotation is not bool:
            given[key] = _as_typed(value)
        elif isinstance(value, bool):
            given[key] = value
        else:
            raise UsageError(f"{key} must be true or false, not {value!r}")
    return checked(schema, given)


def _as_typed(value: Any) -> str | list[str]:
    """Turn a YAML value into the words of a command line, so that a folder named 2024 stays a name."""
    words = [str(one) for one in as_list(value)]
    return words[0] if len(words) == 1 else words


def _deciding_options(options: CommandOptions) -> dict[str, Any]:
    """Select the options for a cache key. Defaults are left out, so a release with a new option finds old stages."""
    return {
        key: value
        for key, value in options
        if key not in OPERATIONAL + SET_BY_THE_WORKFLOW and value != type(options).model_fields[key].default
    }


class Prepare(Work):
    marker = MANIFEST

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        self.options = parse_options(prepare.Options, settings)
        self.options.source = inputs.resolve_data(self.options.source)
        self.storage = workflow.folder.parent
        self.images = self._image_folder()
        self.is_prepared = is_prepared(Location.of(self.options.source))  # then it is used where it lies
        if self.is_prepared:
            self.marker = "source.json"
            if unusable := _deciding_options(self.options).keys() - {"source"}:
                raise UsageError(f"{self.options.source} is already a prepared set, so {min(unusable)} cannot apply")

    def identity(self) -> Any:
        source = self.options.source
        identity = _deciding_options(self.options) | {"source": inputs.data_fingerprint(source, self.storage)}
        if self.images and not self.images.startswith(f"{source}/"):
            identity["images"] = sources.signature(self.images, self.storage)
        return identity

    def _image_folder(self) -> str | None:
        """Find a table's images as `prepare` does: beside the table, or else from the current folder."""
        source, folder = self.options.source, self.options.image_folder
        if folder is None:
            return None
        beside = os.path.join(source if os.path.isdir(source) else os.path.dirname(source), folder)
        if os.path.isdir(beside):
            return os.path.abspath(beside)
        if not os.path.isdir(folder):
            return None
        self.options.image_folder = os.path.abspath(folder)  # the stage runs in another folder
        return self.options.image_folder

    def demand(self, capacity: Capacity) -> Demand:
        return NOTHING  # the source lies on the workflow's node, which may offer Ray no cores

    def run(self, context: StageContext) -> Value:
        if not self.is_prepared:
            return prepare.run(self.options.model_copy(update={"out": context.folder.uri})).value
        value = Manifest.read(Location.of(self.options.source)).summary() | {"out": self.options.source}
        (context.folder / self.marker).write_json(value)
        return value

    def output(self, folder: Location, value: Value, part: str | None) -> str:
        return self.options.source if self.is_prepared else folder.uri


class ModelCommand(Work):
    """A command that opens models. `models` lists the saved ones, and `data` is the path of its data."""

    def __init__(self, workflow: Workflow, models: list[str], data: str | None, trust_code: bool, device: str) -> None:
        self.ray = workflow.common.ray
        self.storage = workflow.folder.parent
        self.models = models
        self.data = data
        self.device = device
        self.code = [model_code(model) for model in models] if trust_code else []

    def fingerprints(self) -> dict[str, Any]:
        return {
            "data": self.data and inputs.data_fingerprint(self.data, self.storage),
            "model": [model_fingerprint(model) for model in self.models],
            "code": list(map(user_code.digests, self.code)),
        }

    def local_inputs(self) -> dict[str, str]:
        paths = {"data": self.data} | {f"model {number}": model for number, model in enumerate(self.models, 1)}
        return {key: path for key, path in paths.items() if path and path.startswith("/")}

    def demand(self, capacity: Capacity) -> Demand:
        """Ask for one GPU, or for half of a node's cores."""
        worker = self.one_worker(capacity)
        return Demand(worker if worker.gpu else Placement(1, max(1, worker.cpus // 2), False), in_task=True)

    def one_worker(self, capacity: Capacity) -> Placement:
        gpu = self.ray.gpu if self.device == "auto" else self.device.startswith("cuda")
        if self.device.startswith("cuda") and not any(node.gpus and node.count for node in capacity.at_most):
            raise UsageError(f"device is {self.device}, but the cluster has no GPU that PyTorch can use")
        asked = {"workers": 1, "cpus_per_worker": None, "gpu": gpu}
        return place(self.ray.model_copy(update=asked), 2, capacity)

    def set_up(self, options: Options, context: StageContext, **own: Any) -> Options:
        """Return `options` with what the workflow decides."""
        if self.device == "auto" and not context.demand.gpus:
            own["device"] = "cpu"
        elif self.device.startswith("cuda"):  # the stage sees only the GPU that Ray has chosen for it
            own["device"] = "cuda"
        own["overwrite"] = True  # the folder is the stage's, and an attempt on another node may have left files in it
        return options.model_copy(update={"storage": self.storage.uri, "mlflow_uri": context.tracking_uri} | own)


class Evaluate(ModelCommand):
    marker = "scores.json"

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        if "workers" in settings:
            raise UsageError("workers is not one of its keys: in a workflow, a model is scored in one process")
        options = parse_options(evaluate.Options, settings)
        options.data = inputs.resolve_data(options.data)
        options.model = inputs.resolve_model(options.model, workflow)
        self.options = options
        device = "cpu" if options.int8 else options.device
        super().__init__(workflow, [options.model], options.data, options.trust_code, device)

    def identity(self) -> Any:
        return _deciding_options(self.options) | self.fingerprints()

    def conditions(self) -> dict[str, Any]:
        """Return what decides the scores, apart from the model."""
        return _deciding_options(self.options) | {"model": None, "split": None}

    def run(self, context: StageContext) -> Value:
        options = self.set_up(self.options, context, out=None)
        saved = saved_at(options.model)
        if saved and task_named(config_in(saved).task).has_review:
            options.review = context.folder.uri
        value = evaluate.run(options, results_folder=context.folder).value
        (context.folder / self.marker).write_json(value)
        return value


class Export(ModelCommand):
    marker = "model.onnx"

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        options = parse_options(export.Options, settings)
        options.data = options.data and inputs.resolve_data(options.data)
        options.model = inputs.resolve_model(options.model, workflow)
        self.options = options
        super().__init__(workflow, [options.model], options.data, options.trust_code, device="cpu")

    def identity(self) -> Any:
        return _deciding_options(self.options) | self.fingerprints()

    def run(self, context: StageContext) -> Value:
        return export.run(self.set_up(self.options, context, out=(context.folder / self.marker).uri)).value


class Analyze(ModelCommand):
    marker = "locality.parquet"

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        models = settings.pop("models", None) or [settings.get("model")]
        first, *others = as_list(models)
        options = parse_options(analyze.Options, settings | {"model": first})
        options.data = inputs.resolve_data(options.data)
        options.model = inputs.resolve_model(options.model, workflow)
        options.others = [inputs.resolve_model(str(model), workflow) for model in others]
        if options.picture:
            options.picture = Location.of(options.picture).uri
            if not Location(options.picture).is_file():
                raise UsageError(f"{options.picture} does not exist")
        self.options = options
        super().__init__(workflow, [options.model, *options.others], options.data, options.trust_code, options.device)

    def identity(self) -> Any:
        picture = self.options.picture and Location(self.options.picture).read().hex()
        return _deciding_options(self.options) | self.fingerprints() | {"picture": picture}

    def local_inputs(self) -> dict[str, str]:
        paths = super().local_inputs()
        if self.options.picture and self.options.picture.startswith("/"):
            paths["picture"] = self.options.picture
        return paths

    def run(self, context: StageContext) -> Value:
        return analyze.run(self.set_up(self.options, context, out=context.folder.uri, no_mlflow=True)).value


class Benchmark(ModelCommand):
    marker = "benchmark.json"

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        self.options = parse_options(benchmark.Options, settings)
        saved = []
        names = []
        for number, text in enumerate(self.options.models):
            label, modes = model_and_modes(text)
            if inputs.is_pending(label) or "/" in label.partition(",")[0] or Location.of(label).children():
                saved.append(inputs.resolve_model(label, workflow))
                self.options.models[number] = saved[-1] + modes
            else:
                names += re.findall(r"[\w.]+:\w+", text)
        super().__init__(workflow, saved, None, self.options.trust_code, self.options.device)
        self.code = [*self.code, *(user_code.collect([name]) for name in names)]

    def check(self) -> None:
        filled = argparse.Namespace(**dict(self.options))
        fill_defaults(filled)
        for text in self.options.models:
            label, modes = model_and_modes(text)
            if label in self.models:  # it may not exist yet, so only its modes are checked
                Subject.parse("couplformer_micro" + modes, filled.modes)
            else:
                subject = Subject.parse(text, filled.modes)
                subject.build(subject.size)

    def identity(self) -> Any:
        texts = self.options.models
        for model in self.models:
            texts = [text.replace(model, model_fingerprint(model), 1) for text in texts]
        return _deciding_options(self.options) | {
            "device": self.options.device,
            "gpu": self.ray.gpu,
            "models": texts,
            "code": list(map(user_code.digests, self.code)),
        }

    def demand(self, capacity: Capacity) -> Demand:
        """Ask for all of a node's cores: timings need the node to be quiet."""
        gpu = self.one_worker(capacity).gpu
        cores = max(node.cpus for node in capacity.at_most if node.count and (node.gpus or not gpu))
        return Demand(Placement(1, cores, gpu), in_task=True, needs_quiet=True)

    def run(self, context: StageContext) -> Value:
        return benchmark.run(self.set_up(self.options, context, out=context.folder.uri, no_mlflow=True)).value
