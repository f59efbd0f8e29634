"""The stages that are a command with its options as keys: prepare, evaluate, analyze, benchmark and export."""

import argparse
import importlib
import re
from typing import Any, NoReturn

from couplformer.benchmark.arguments import fill_defaults
from couplformer.benchmark.cases import Subject, split_modes
from couplformer.errors import nearest
from couplformer.saved import CONFIG
from data_prep.files import Location
from data_prep.manifest import MANIFEST, Manifest, is_prepared
from pipelines.runtime.cluster.capacity import Capacity
from pipelines.runtime.cluster.placement import Placement, place
from pipelines.runtime.cluster.user_code import UserCode
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.models import model_code
from pipelines.runtime.storage.model_folders import model_fingerprint, saved_at
from pipelines.workflows import inputs
from pipelines.workflows.definition import Workflow
from pipelines.workflows.work import NOTHING, Demand, Setting, Value, Work

SET_BY_THE_WORKFLOW = ("help", "out", "storage", "overwrite", "no_mlflow", "mlflow_uri", "others", "review")
OPERATIONAL = ("device", "batch_size", "workers", "trust_code")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(re.sub(r"--([\w-]+)", lambda flag: flag[1].replace("-", "_"), message))


class Command(Work):
    """The command's own parser checks the keys, and its own `run` does the work."""

    command: str
    out = ""  # what it writes, within its folder

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        parser = _Parser()
        importlib.import_module(f"pipelines.{self.command}").add_arguments(parser)
        self.options = parser.parse_args(_words(parser, settings))
        given = (key for key in vars(self.options) if key in settings and key not in OPERATIONAL)
        self.given = {key: value for key in given if (value := getattr(self.options, key)) != parser.get_default(key)}
        self.ray, self.storage = workflow.common.ray, workflow.folder.parent
        if getattr(self.options, "data", None):
            self.options.data = inputs.data_place(self.options.data)
        self.models = self.place_models()
        trusts = getattr(self.options, "trust_code", False)
        self.code = [model_code(model) for model in self.models if trusts]

    def place_models(self) -> list[str]:
        self.options.model = inputs.model_place(self.options.model)
        return [self.options.model]

    def identity(self) -> Any:
        data = self.options.data and inputs.data_fingerprint(self.options.data, self.storage)
        models = [model_fingerprint(model) for model in self.models]
        return self.given | {"data": data, "model": models, "code": list(map(inputs.code_fingerprint, self.code))}

    def local_inputs(self) -> dict[str, str]:
        places = {key: getattr(self.options, key, None) for key in ("data", "picture")}
        places |= {f"model {number}": model for number, model in enumerate(self.models, 1)}
        return {key: place for key, place in places.items() if place and place.startswith("/")}

    def demand(self, capacity: Capacity) -> Demand:
        """One GPU, or half of a node's cores."""
        one = self.one_worker(capacity)
        return Demand(one if one.gpu else Placement(1, max(1, one.cpus // 2), False), in_task=True)

    def one_worker(self, capacity: Capacity) -> Placement:
        on_cpu = getattr(self.options, "device", "cpu") == "cpu" or getattr(self.options, "int8", False)
        asked = {"workers": 1, "cpus_per_worker": None, "gpu": False if on_cpu else self.ray.gpu}
        return place(self.ray.model_copy(update=asked), 2, capacity)

    def run(self, setting: Setting) -> Value:
        for code in self.code:
            code.install()
        out = setting.folder / self.out if self.out else setting.folder
        options = vars(self.options) | {"out": out.uri, "storage": self.storage.uri, "no_mlflow": True}
        options["mlflow_uri"] = setting.tracking_uri
        return importlib.import_module(f"pipelines.{self.command}").run(argparse.Namespace(**options)).value


class Prepare(Command):
    command, marker = "prepare", MANIFEST

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        super().__init__(settings, workflow)
        self.options.source = inputs.data_place(self.options.source)
        self.is_prepared = is_prepared(Location.of(self.options.source))  # then it is used where it lies
        if self.is_prepared:
            self.marker = "source.json"
            if options := self.given.keys() - {"source"}:
                raise UsageError(f"{self.options.source} is already a prepared set, so {min(options)} cannot apply")

    def place_models(self) -> list[str]:
        return []

    def identity(self) -> Any:
        return self.given | {"source": inputs.data_fingerprint(self.options.source, self.storage)}

    def demand(self, capacity: Capacity) -> Demand:
        return NOTHING  # the source lies on the workflow's node, which may offer Ray no cores

    def run(self, setting: Setting) -> Value:
        if not self.is_prepared:
            return super().run(setting)
        value = Manifest.read(Location.of(self.options.source)).summary() | {"out": self.options.source}
        (setting.folder / self.marker).write_json(value)
        return value

    def output(self, folder: Location, value: Value, part: str | None) -> str:
        return self.options.source if self.is_prepared else folder.uri


class Evaluate(Command):
    command, marker = "evaluate", "scores.json"
    out = "detections.json"

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        if "workers" in settings:
            raise UsageError("workers is not one of its keys: in a workflow, a model is scored in one process")
        super().__init__(settings, workflow)

    def run(self, setting: Setting) -> Value:
        saved = saved_at(self.options.model)
        if saved and (saved / CONFIG).read_json()["task"] == "classification":
            self.options.review = setting.folder.uri
        (setting.folder / self.marker).write_json(value := super().run(setting))
        return value


class Export(Command):
    command = "export"
    marker = out = "model.onnx"


class Analyze(Command):
    command, marker = "analyze", "locality.parquet"

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        models = settings.pop("models", None) or [settings.get("model")]
        first, *self.others = models if isinstance(models, list) else [models]
        super().__init__(settings | {"model": first}, workflow)
        if self.options.picture:
            self.options.picture = Location.of(self.options.picture).uri
            if not Location(self.options.picture).is_file():
                raise UsageError(f"{self.options.picture} does not exist")

    def place_models(self) -> list[str]:
        self.options.others = [inputs.model_place(str(model)) for model in self.others]
        return [*super().place_models(), *self.options.others]

    def identity(self) -> Any:
        return super().identity() | {"picture": self.options.picture and Location(self.options.picture).read().hex()}


class Benchmark(Command):
    command, marker = "benchmark", "benchmark.json"

    def __init__(self, settings: dict[str, Any], workflow: Workflow) -> None:
        self.named: list[str] = []
        super().__init__(settings, workflow)
        self.code += [UserCode.of(name) for text in self.named for name in re.findall(r"attention=([\w.]+:\w+)", text)]

    def place_models(self) -> list[str]:
        saved, texts = [], []
        for text in self.options.models:
            label, modes = split_modes(text)
            if inputs.is_pending(label) or "/" in label.partition(",")[0] or Location.of(label).children():
                saved.append(label := inputs.model_place(label))
            else:
                self.named.append(text)
            texts.append(label + modes)
        self.options.models = texts
        return saved

    def check(self) -> None:
        fill_defaults(options := argparse.Namespace(**vars(self.options)))
        for text in self.options.models:
            label, modes = split_modes(text)
            subject = Subject.parse(("couplformer_micro" if label in self.models else label) + modes, options.modes)
            if label not in self.models:
                subject.build(subject.size)

    def identity(self) -> Any:
        texts = self.options.models
        for model in self.models:
            texts = [text.replace(model, model_fingerprint(model), 1) for text in texts]
        where = {"device": self.options.device, "gpu": self.ray.gpu}
        return self.given | where | {"models": texts, "code": list(map(inputs.code_fingerprint, self.code))}

    def demand(self, capacity: Capacity) -> Demand:
        """All of a node's cores: timings need it to be quiet."""
        gpu = self.one_worker(capacity).gpu
        cores = max(node.cpus for node in capacity.at_most if node.count and (node.gpus or not gpu))
        return Demand(Placement(1, cores, gpu), in_task=True, needs_quiet=True)


def _words(parser: argparse.ArgumentParser, settings: dict[str, Any]) -> list[str]:
    """The command line that the keys stand for."""
    actions = {action.dest: action for action in parser._actions}
    known = [key for key in actions if key not in SET_BY_THE_WORKFLOW]
    flags, positional = ["--out=-"] * ("out" in actions), []
    for key, value in settings.items():
        if key not in known:
            raise UsageError(f"{key} is not one of its keys.{nearest(key, known)} They are {', '.join(known)}.")
        action, texts = actions[key], [str(one) for one in (value if isinstance(value, list) else [value])]
        if value is None:
            continue
        if action.nargs is None and len(texts) != 1:
            raise UsageError(f"{key} takes one value, not {value!r}")
        if not action.option_strings:
            positional += texts
        elif action.nargs == 0:
            if not isinstance(value, bool):
                raise UsageError(f"{key} must be true or false, not {value!r}")
            flags += action.option_strings if value else []
        else:
            flags += (
                [f"{action.option_strings[0]}={texts[0]}"] if action.nargs is None else [*action.option_strings, *texts]
            )
    return [*flags, *(["--", *positional] if positional else [])]
