"""One stage's process. This file imports little, so that the driver hears at once that the stage has started."""

import logging
import os
import pickle
import traceback
import warnings
from typing import Any

import ray
from ray.util.queue import Queue

from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.faults import passing_fault
from pipelines.runtime.console.output import route_logs
from pipelines.runtime.errors import NoRoomError, RunFailedError, describe, is_users_mistake

log = logging.getLogger(__name__)


class _Relay(logging.Handler):
    def __init__(self, stage: str, messages: Queue) -> None:
        super().__init__()
        self.stage = stage
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.put((self.stage, record.levelno, record.getMessage()))


def _log_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
    if not issubclass(category, DeprecationWarning | FutureWarning):  # those are for whoever wrote the code
        log.warning("%s", str(message).strip())


def run_stage(name: str, sealed: bytes, environment: dict[str, str], messages: Queue) -> tuple[Any, Exception | None]:
    """Run a pickled stage, and return its value or why it failed."""
    connection.enter_task(environment)
    if not ray.get_gpu_ids():  # Ray would leave every GPU in sight, though other stages may hold them
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    route_logs(_Relay(name, messages))
    warnings.showwarning = _log_warning
    log.info("started")
    try:
        import torch

        from pipelines.runtime.tasks.registry import register

        work, context, tasks = pickle.loads(sealed)
        register(*tasks)
        torch.set_num_threads(max(1, context.demand.placement.cpus))
        return work.run(context), None
    except Exception as error:
        if fault := passing_fault(error):
            return None, fault  # the scheduler starts the stage again, as it does for a lost process
        if not is_users_mistake(error) and not isinstance(error, RunFailedError | OSError):
            log.warning(traceback.format_exc())
        if isinstance(error, NoRoomError):
            return None, NoRoomError(describe(error))
        return None, RunFailedError(describe(error))
