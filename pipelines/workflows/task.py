"""One stage's process. This file imports little, so that the driver hears at once that the stage has started."""

import logging
import os
import warnings
from typing import Any

import ray
from ray.util.queue import Queue

from pipelines.runtime.cluster.environment import Portable
from pipelines.runtime.cluster.faults import for_the_driver
from pipelines.runtime.cluster.heartbeat import log_warning
from pipelines.runtime.console.output import route_logs

log = logging.getLogger(__name__)


class _Relay(logging.Handler):
    def __init__(self, stage: str, messages: Queue) -> None:
        super().__init__()
        self.stage = stage
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.put((self.stage, record.levelno, record.getMessage()))


def run_stage(name: str, work: Portable[Any], messages: Queue) -> tuple[Any, Exception | None]:
    """Run a stage, and return its value or why it failed."""
    if not ray.get_gpu_ids():  # Ray would leave every GPU in sight, though other stages may hold them
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    route_logs(_Relay(name, messages))
    warnings.showwarning = log_warning
    log.info("started")
    try:
        return work(), None
    except Exception as error:
        return None, for_the_driver(error)
