"""Answering for one part after another. It needs no Ray."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import torch

import couplformer
from couplformer.prediction.answerer import Answerer
from couplformer.saved import ModelConfig
from couplformer.user_code import Code
from data_prep.files import Location
from pipelines.predict import Options
from pipelines.predicting import answering
from pipelines.predicting.folder import PredictionFolder
from pipelines.runtime.cluster.shared_paths import not_shared


@dataclass(frozen=True)
class PredictionJob:
    """All that a worker on any node needs. The model travels with it, so it may lie on the head alone."""

    folder: PredictionFolder
    model_files: dict[str, bytes] = field(repr=False)
    code: Code = field(repr=False)
    options: Options = field(repr=False)


def schema_of(answerer: Answerer, config: ModelConfig, options: Options) -> pa.Schema:
    example = pa.Table.from_pylist([answerer.row(answerer.example(config), config)])
    embedding = [("embedding", pa.list_(pa.float32()))] if options.embeddings else []
    return pa.schema([("image", pa.string()), *example.schema, *embedding, ("error", pa.string())])


class PartWorker:
    def __init__(self, job: PredictionJob, device: torch.device, cpus: int) -> None:
        self.job = job
        self.cpus = cpus
        if not job.folder.record_file.is_file():
            raise not_shared(os.uname().nodename, job.folder.location, "--out")
        self.disks = job.folder.disks()
        self._check_visible()
        with tempfile.TemporaryDirectory(prefix="couplformer-") as scratch:
            for name, content in job.model_files.items():
                Path(scratch, name).write_bytes(content)
            model = couplformer.load(scratch, trust_code=True)  # the command has checked --trust-code
        self.predictor = answering.predictor_for(model.to(device), job.options)
        self.schema = schema_of(self.predictor.answerer, self.predictor.config, job.options)

    def predict(self, number: int) -> None:
        """Write the answers of one part."""
        entries = self.job.folder.entries(number)
        results = answering.results(self.predictor, entries, bool(self.job.options.embeddings), self.cpus)
        table = pa.Table.from_pylist([result.row | {"embedding": result.embedding} for result in results], self.schema)
        self._check_visible()  # a mount that was lost meanwhile must not be stored as missing images
        self.job.folder.write_answers(number, table)

    def _check_visible(self) -> None:
        for folder in self.disks:
            if not _has_children(folder):
                raise not_shared(os.uname().nodename, folder, "IMAGE")


def _has_children(folder: Location) -> bool:
    """Tell a folder with files from an empty mount point, without listing a million names."""
    if not folder.path.is_dir():
        return False
    with os.scandir(folder.path) as children:
        return any(True for _ in children)
