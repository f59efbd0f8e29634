"""From listed images to rows, by way of `Predictor`. Every form of `predict`'s output is written from these rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import nn

from couplformer.errors import NotFiniteError
from couplformer.hardware import is_out_of_memory
from couplformer.prediction.answerer import Input, Row
from couplformer.prediction.pictures import decoded
from couplformer.prediction.predictor import Predictor
from data_prep.images import UnreadableImageError, decoder
from data_prep.names import printable
from pipelines.predict import Options
from pipelines.predicting import reading
from pipelines.predicting.entries import Entry
from pipelines.runtime.errors import UsageError


def predictor_for(model: nn.Module, options: Options) -> Predictor:
    """A task uses those of the options that apply to it."""
    return Predictor(model, **options.model_dump(include={"batch_size", "top", "min_score", "tile", "pixel_range"}))


@dataclass
class Result:
    row: Row  # its `image`, and either the answer or an `error`
    content: reading.Content
    given: Input | None = None  # to the predictor
    embedding: np.ndarray | None = None


def results(predictor: Predictor, entries: list[Entry], with_embeddings: bool, threads: int) -> Iterator[Result]:
    """Yield each entry's result, in their order. An image that cannot be read does not stop the others."""
    preprocessing = predictor.config.preprocessing
    as_prepared = decoder(predictor.pixel_range or preprocessing.pixel_range, preprocessing.bands, preprocessing.depth)

    def prepare(pair: tuple[Entry, reading.Content]) -> Result:
        entry, content = pair
        try:
            if isinstance(content, UnreadableImageError):
                raise content
            # `prepare` has settled the range of a set's images.
            is_prepared = entry.crc32 is not None
            picture = as_prepared(content) if is_prepared else decoded(content, preprocessing, predictor.pixel_range)
            return Result({"image": entry.name}, content, predictor.prepare(picture, entry.original_size))
        except UnreadableImageError as error:
            return Result({"image": entry.name, "error": printable(str(error))}, content)

    pairs = zip(entries, reading.contents(entries), strict=True)
    waiting = reading.ahead(prepare, pairs, threads, most=predictor.batch_size)
    while batch := list(itertools.islice(waiting, predictor.batch_size)):
        if readable := [result for result in batch if "error" not in result.row]:
            _answer(predictor, readable, with_embeddings)
        yield from batch


def _answer(predictor: Predictor, batch: list[Result], with_embeddings: bool) -> None:
    inputs = [result.given for result in batch if result.given]
    try:
        answers = predictor.answers(inputs)
        embeddings = predictor.embeddings(inputs) if with_embeddings else [None] * len(batch)
    except NotFiniteError as error:
        if len(batch) == 1:
            batch[0].row["error"] = str(error)
        else:  # the fault may be one image's
            for result in batch:
                _answer(predictor, [result], with_embeddings)
        return
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UsageError("out of memory. Lower --batch-size and repeat the command.") from None
        raise
    for result, answer, embedding in zip(batch, answers, embeddings, strict=True):
        result.row |= predictor.answerer.row(answer, predictor.config)
        result.embedding = embedding
