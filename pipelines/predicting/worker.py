"""Answering for one part after another. It needs no Ray."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

import couplformer
from couplformer.hardware import is_out_of_memory
from data_prep.files import Location
from data_prep.images import UnreadableImageError, decoder
from data_prep.names import printable
from pipelines.predicting import reading
from pipelines.predicting.folder import PredictionFolder
from pipelines.predicting.listing import Entry
from pipelines.runtime.cluster.shared_paths import not_shared
from pipelines.runtime.cluster.user_code import UserCode
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks.registry import register
from pipelines.runtime.tasks.specification import Request, Row, TaskSpec


@dataclass(frozen=True)
class PredictionJob:
    """All that a worker on any node needs. The model travels with it, so it may lie on the head alone."""

    folder: PredictionFolder
    model_files: dict[str, bytes] = field(repr=False)
    code: UserCode
    task: TaskSpec
    request: Request
    with_embeddings: bool


class PartWorker:
    def __init__(self, job: PredictionJob, device: torch.device, cpus: int) -> None:
        self.job = job
        self.cpus = cpus
        if not job.folder.record_file.is_file():
            raise not_shared(os.uname().nodename, job.folder.location, "--out")
        self.disks = job.folder.disks()
        self._check_visible()
        register(job.task)
        job.code.install()
        with tempfile.TemporaryDirectory(prefix="couplformer-") as scratch:
            for name, content in job.model_files.items():
                Path(scratch, name).write_bytes(content)
            model = couplformer.load(scratch, trust_code=True)  # the command has checked --trust-code
        predictor = job.request.predictor(model.to(device))
        self.answerer = job.task.answerer(predictor, job.request)
        preprocessing = predictor.config.preprocessing
        self.decode = decoder(preprocessing.pixel_range, preprocessing.bands, preprocessing.depth)
        self.columns = {"image": pa.string(), **self.answerer.columns}
        if job.with_embeddings:
            self.columns["embedding"] = pa.list_(pa.float32())
        self.columns["error"] = pa.string()

    def predict(self, number: int) -> None:
        """Write the answers of one part."""
        entries = self.job.folder.entries(number)
        size = min(self.job.request.batch_size, self.answerer.largest_batch or self.job.request.batch_size)
        inputs = reading.ahead(self._model_input, reading.contents(entries), self.cpus, most=size)
        pairs: Iterator[tuple[Entry, Any]] = zip(entries, inputs, strict=True)
        tables = []
        while batch := list(itertools.islice(pairs, size)):
            tables.append(pa.Table.from_pylist(self._rows(batch), pa.schema(self.columns)))
        self._check_visible()  # a mount that was lost meanwhile must not be stored as missing images
        self.job.folder.write_answers(number, pa.concat_tables(tables))

    def _model_input(self, content: reading.Content) -> Any:
        if isinstance(content, UnreadableImageError):
            return content
        try:
            return self.answerer.prepare(self.decode(content))
        except UnreadableImageError as error:
            return error

    def _rows(self, batch: list[tuple[Entry, Any]]) -> list[Row]:
        rows: list[Row] = []
        readable = []
        for entry, given in batch:
            rows.append({"image": entry.name})
            if isinstance(given, UnreadableImageError):
                rows[-1]["error"] = printable(str(given))
            else:
                readable.append(given)
        if readable:
            for row, answer in zip([row for row in rows if "error" not in row], self._answers(readable), strict=True):
                row |= answer
        return rows

    def _answers(self, inputs: list[Any]) -> list[Row]:
        try:
            answers = self.answerer.answer(inputs)
            if self.job.with_embeddings:
                for answer, embedding in zip(answers, self.answerer.embed(inputs), strict=True):
                    answer["embedding"] = embedding
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise UsageError("out of memory. Lower --batch-size and repeat the command.") from None
            raise
        return answers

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
