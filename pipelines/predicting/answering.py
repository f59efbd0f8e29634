"""From listed images to rows, by way of `Predictor`. Every form of `predict`'s output is written from these rows."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from couplformer.errors import NotFiniteError, TooLargeError
from couplformer.hardware import is_out_of_memory, keep_freed_memory
from couplformer.precision import without_tf32
from couplformer.prediction.answerer import Input, Row
from couplformer.prediction.pictures import decoded
from couplformer.prediction.predictor import Predictor
from data_prep.images import UnreadableImageError, decoder
from data_prep.names import printable
from pipelines.predict import Options
from pipelines.predicting import reading
from pipelines.predicting.entries import Entry
from pipelines.runtime.errors import UsageError

SMALLEST_SHARE = 4  # images; with fewer, reading the weights and Python's own work would outweigh the gain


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

    def answered(batch: list[Result]) -> list[Result]:
        if readable := [result for result in batch if "error" not in result.row]:
            _answer(predictor, readable, with_embeddings)
        return batch

    def answered_share(share: list[tuple[Entry, reading.Content]]) -> list[Result]:
        return answered(list(map(prepare, share)))

    pairs = zip(entries, reading.contents(entries), strict=True)
    cores = min(threads, torch.get_num_threads())
    streams = _streams(predictor, len(entries), cores)
    if streams == 1:
        prepared = reading.ahead(prepare, pairs, threads, most=predictor.batch_size)
        while batch := list(itertools.islice(prepared, predictor.batch_size)):
            yield from answered(batch)
        return

    keep_freed_memory()
    sizes = _share_sizes(len(entries), predictor.batch_size, streams)
    shares = (list(itertools.islice(pairs, size)) for size in sizes)
    take_cores = functools.partial(torch.set_num_threads, cores // streams)
    with contextlib.ExitStack() as undo:
        # The streams change two settings of the whole process, and would not restore them in order.
        undo.enter_context(without_tf32())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        for share in reading.ahead(answered_share, shares, streams, most=2 * streams, start=take_cores):
            yield from share


def _streams(predictor: Predictor, images: int, cores: int) -> int:
    """Count the threads that each decode and answer for a share of a batch, on an equal share of the cores.

    When one pass takes all cores, they wait for each other after every operator, and longest while one is decoding.
    """
    if predictor.device.type != "cpu" or predictor.config.code_names:  # a user's code may not be safe in threads
        return 1
    most = min(predictor.batch_size, images) // SMALLEST_SHARE
    return max((count for count in range(1, min(most, cores) + 1) if cores % count == 0), default=1)


def _share_sizes(images: int, batch_size: int, streams: int) -> Iterator[int]:
    """The last shares are smaller, so that the streams finish together."""
    while images > 0:
        size = min(batch_size // streams, max(SMALLEST_SHARE, images // (2 * streams)))
        yield size
        images -= size


def _answer(predictor: Predictor, batch: list[Result], with_embeddings: bool) -> None:
    inputs = [result.given for result in batch if result.given]
    try:
        answers = predictor.answers(inputs)
        embeddings = predictor.embeddings(inputs) if with_embeddings else [None] * len(batch)
    except (NotFiniteError, TooLargeError) as error:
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
