"""One row of a benchmark: a model, a mode and an input, and the call that is timed for it."""

import argparse
import ast
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm.layers
import torch
from PIL import Image
from torch import nn

from couplformer import saved, user_code
from couplformer.benchmark import openvino_peer
from couplformer.benchmark.arguments import MODES
from couplformer.benchmark.workloads import Workload, workload_of
from couplformer.errors import CouplformerError
from couplformer.inference import Frozen, optimize_for_inference
from couplformer.models import Couplformer, factory
from couplformer.precision import DTYPES, autocast
from couplformer.preprocessing import Preprocessing

log = logging.getLogger(__name__)

CPU_MODES = ("onnx", "int8", "onnx-int8", "openvino", "openvino-int8")
PRECISIONS = {mode: ["fp32"] for mode in (*CPU_MODES, "predictor")}  # of the modes that do not take every one
CPU_PRECISIONS = PRECISIONS | {"optimized": ["fp32", "bf16"]}
PHOTOGRAPH = (375, 500)  # the commonest size in ImageNet


def split_modes(text: str) -> tuple[str, str]:
    """Split a MODEL argument into the model and its `@mode,...`, which may be empty."""
    label, at, modes = text.rpartition("@")
    if not at or os.path.exists(text):  # a folder may have an @ in its name
        return text, ""
    return label, at + modes


@dataclass(frozen=True)
class Subject:
    """A model to measure, and the modes to measure it in."""

    label: str
    name: str
    arguments: dict[str, Any]
    size: tuple[int, int]  # its own
    modes: tuple[str, ...]
    workload: Workload = Workload()
    code: user_code.Code = field(default_factory=dict, repr=False)  # what a name refers to; a saved model has its own

    @classmethod
    def parse(cls, text: str, usual_modes: list[str], trust_code: bool = False) -> "Subject":
        """Read `NAME[,argument=value...][@mode,...]`. Of a saved model, only the architecture is used."""
        label, suffix = split_modes(text)
        modes = suffix[1:].split(",") if suffix else usual_modes
        if unknown := set(modes) - set(MODES):
            raise CouplformerError(f"there is no mode {min(unknown)!r}; choose from {', '.join(MODES)}")
        if os.path.exists(label) or "/" in label.partition(",")[0]:
            config = saved.safe_config(saved.model_folder(label), trust_code)
            arguments = {key: value for key, value in config.arguments.items() if key != "img_size"}
            subject = cls(label, config.name, arguments, config.preprocessing.size, tuple(modes), workload_of(config))
        else:
            name, *pairs = re.split(r",(?=\w+=)", label)
            arguments = {key: _literal(value) for key, _, value in (pair.partition("=") for pair in pairs)}
            size = factory.default_config(name)["input_size"][1:]
            code = user_code.collect([name, arguments.get("attention")])
            subject = cls(label, name, arguments, size, tuple(modes), code=code)
        if refused := saved.LOADER_ARGUMENTS & set(arguments):
            raise CouplformerError(f"{label}: {min(refused)} cannot be set here")
        if wrong := set(modes) - set(subject.workload.modes):
            possible = ", ".join(subject.workload.modes)
            raise CouplformerError(f"the mode {min(wrong)} does not apply to {label}; choose from {possible}")
        return subject

    def build(self, size: tuple[int, int]) -> nn.Module:
        torch.manual_seed(0)
        with user_code.using(self.code):
            return self.workload.build(self.name, self.arguments, size).eval()

    @property
    def channels(self) -> int:
        return self.arguments.get("in_chans", 3)


@dataclass(frozen=True)
class Case:
    subject: Subject
    mode: str
    size: tuple[int, int]
    batch: int
    precision: str
    device: torch.device

    @property
    def trains(self) -> bool:
        return self.mode.startswith("train")

    @property
    def is_exported(self) -> bool:
        return self.mode.startswith(("onnx", "openvino"))

    def folder(self, scratch: Path) -> Path:
        """Where the files of this model at this size are kept."""
        folder = scratch / hashlib.sha256(f"{self.subject.label} {self.size}".encode()).hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        return folder

    def images(self) -> torch.Tensor:
        return torch.randn(self.batch, self.subject.channels, *self.size, device=self.device)

    def autocast(self) -> torch.autocast:
        return autocast(DTYPES[self.precision], self.device)

    def prepare(self, scratch: Path) -> Callable[[], object]:
        """Make the call that is timed. `scratch` keeps exported files from one process to the next."""
        images = self.images()
        if self.mode.startswith("onnx"):
            return _onnx_call(self, scratch, images)
        if self.mode.startswith("openvino"):
            return openvino_peer.fastest_call(exported_file(self, scratch), self.mode, self.batch)
        if self.mode == "predictor":
            return _predictor_call(self, scratch)
        if self.device.type == "cuda":  # timm leaves Swin's fused attention off unless it is asked for
            timm.layers.set_fused_attn(True, experimental=True)
        model: Any = self.subject.build(self.size).to(self.device)
        if self.trains:
            return _training_step(self, model.train(), images)
        autocast = self.autocast
        # `optimize_for_inference` leaves other models alone on a CPU, which would not be their best.
        if self.mode == "compiled" or (self.mode == "optimized" and not _is_ours(model)):
            model = Frozen(model, dynamic=False, cuda_graphs=type(self.subject.workload) is Workload)
        elif self.mode != "eager" and self.device.type == "cpu":  # the packed layers round by themselves
            model = optimize_for_inference(model, int8=self.mode == "int8", bf16=self.precision == "bf16")
            autocast = replace(self, precision="fp32").autocast
        elif self.mode != "eager":
            model = optimize_for_inference(model)

        def infer() -> object:
            with torch.no_grad(), autocast():
                return model(images)

        return infer


def without_cpu_modes(subjects: list[Subject]) -> list[Subject]:
    """Leave out the modes that a GPU cannot run, and say so."""
    if left_out := {mode for subject in subjects for mode in subject.modes if mode in CPU_MODES}:
        log.warning("Left out %s: those modes need --device cpu", ", ".join(sorted(left_out)))
    return [
        replace(subject, modes=tuple(mode for mode in subject.modes if mode not in left_out)) for subject in subjects
    ]


def groups_of_cases(subjects: list[Subject], options: argparse.Namespace, device: torch.device) -> list[list[Case]]:
    """Group the cases by their input. The cases of one group are timed in turn."""
    modes = {mode for subject in subjects for mode in subject.modes}
    if device.type != "cpu" and (wrong := modes & set(CPU_MODES)):
        raise CouplformerError(f"the mode {min(wrong)} runs on the CPU; pass --device cpu or choose other --modes")
    if device.type not in ("cpu", "cuda"):
        raise CouplformerError("the benchmark can time only cpu and cuda devices")
    if missing := set(filter(openvino_peer.is_missing, modes)):
        raise CouplformerError(f"the mode {min(missing)} needs OpenVINO: {openvino_peer.INSTALL}")
    limits = CPU_PRECISIONS if device.type == "cpu" else PRECISIONS
    precisions = {mode: [one for one in options.precisions if one in limits.get(mode, [one])] for mode in modes}
    if left_out := {mode for mode in modes if not precisions[mode]}:
        if left_out == modes:
            raise CouplformerError("those modes take only fp32 input; add it to --precisions")
        log.warning("Left out %s: that needs fp32 among --precisions", ", ".join(sorted(left_out)))
    groups = []
    for size, batch in itertools.product(options.sizes or [subjects[0].size], options.batch_sizes):
        cases = [
            Case(subject, mode, size, batch, precision, device)
            for subject in subjects
            for mode in subject.modes
            for precision in precisions[mode]
        ]
        groups.append(cases)
    return groups


def _is_ours(model: nn.Module) -> bool:
    return any(isinstance(part, Couplformer) for part in model.modules())


def _training_step(case: Case, model: nn.Module, images: torch.Tensor) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    scaler = torch.amp.GradScaler(case.device.type, enabled=case.precision == "fp16")
    runner: Any = torch.compile(model, dynamic=False) if case.mode == "train-compiled" else model
    workload = case.subject.workload
    targets = workload.targets(model, images)

    def step() -> None:
        with case.autocast():
            loss = workload.loss(workload.forward(runner, images, targets), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def _onnx_call(case: Case, scratch: Path, images: torch.Tensor) -> Callable[[], object]:
    from couplformer import onnx_export

    session = onnx_export.open_session(exported_file(case, scratch))
    takes_one_image = session.get_inputs()[0].shape[0] == 1
    pieces = images.split(1) if takes_one_image else [images]
    feeds = [{onnx_export.INPUT: piece.numpy()} for piece in pieces]
    return lambda: [session.run(None, feed) for feed in feeds]


def _predictor_call(case: Case, scratch: Path) -> Callable[[], object]:
    """Open the model from a folder, as users do."""
    from couplformer.prediction.predictor import Predictor

    subject, folder = case.subject, case.folder(scratch)
    config = subject.workload.config or _config_of_name(subject)
    config = replace(
        config,
        arguments=factory.sized_arguments(subject.name, subject.arguments, case.size),
        preprocessing=replace(config.preprocessing, size=case.size),
    )
    for name, content in saved.model_files(saved.build(config), config).items():
        (folder / name).write_bytes(content)
    predictor = Predictor(folder, device=str(case.device), batch_size=case.batch, trust_code=True)
    pixels = torch.randint(256, (case.batch, *PHOTOGRAPH, 3), dtype=torch.uint8)
    photographs = [Image.fromarray(one.numpy()) for one in pixels]
    return lambda: predictor(photographs)


def _config_of_name(subject: Subject) -> saved.ModelConfig:
    usual = factory.default_config(subject.name)
    halves = (0.5,) * subject.channels
    preprocessing = Preprocessing(subject.size, halves, halves, usual["crop_pct"], usual["interpolation"])
    classes = list(map(str, range(subject.arguments.get("num_classes", usual["num_classes"]))))
    return saved.ModelConfig(subject.name, subject.arguments, preprocessing, classes, code=subject.code)


def exported_file(case: Case, scratch: Path) -> Path:
    """Write the case's file for ONNX Runtime or OpenVINO into `scratch`, unless it is there already."""
    import onnx

    from couplformer import onnx_export

    subject = case.subject
    file = case.folder(scratch) / f"{case.mode}.{'xml' if case.mode.startswith('openvino') else 'onnx'}"
    if file.exists():
        return file
    if case.mode == "onnx":
        onnx.save(subject.workload.to_onnx(subject.build(case.size), case.size, subject.channels), file)
    elif case.mode == "onnx-int8":
        onnx.save(onnx_export.quantised(onnx.load(exported_file(replace(case, mode="onnx"), scratch))), file)
    elif case.mode == "openvino":
        model = subject.build(case.size)
        # OpenVINO's own tracer lacks operators that a Couplformer uses.
        onnx_file = exported_file(replace(case, mode="onnx"), scratch) if _is_ours(model) else None
        openvino_peer.convert(model, (subject.channels, *case.size), file, onnx_file)
    else:
        openvino_peer.quantise(exported_file(replace(case, mode="openvino"), scratch), file)
    return file


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text
