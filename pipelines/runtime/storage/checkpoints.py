"""A run's newest few training states."""

import hashlib
import logging
import re

from data_prep.files import Location
from pipelines.runtime.errors import UsageError

log = logging.getLogger(__name__)

STATE = "state.safetensors"
MARKER = "sha256"


class DamagedCheckpointError(UsageError):
    pass


class Checkpoints:
    """Object stores cannot rename, so a checkpoint counts once its checksum has been written beside it."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def folder(self, step: int) -> Location:
        return self.location / f"step-{step:09d}"

    def _all_steps(self) -> list[int]:
        return [int(name[5:]) for name in self.location.children() if re.fullmatch(r"step-\d+", name)]

    def steps(self) -> list[int]:
        return [step for step in self._all_steps() if (self.folder(step) / MARKER).is_file()]

    def save(self, step: int, state: bytes | memoryview, keep: int) -> None:
        (self.folder(step) / MARKER).remove()
        (self.folder(step) / STATE).write(state)
        (self.folder(step) / MARKER).write(hashlib.sha256(state).hexdigest().encode())
        kept = [earlier for earlier in self.steps() if earlier <= step][-keep:]
        for other in set(self._all_steps()) - set(kept):
            (self.folder(other) / MARKER).remove()
            self.folder(other).remove()

    def read(self, step: int) -> bytes:
        try:
            expected = (self.folder(step) / MARKER).read()
            state = (self.folder(step) / STATE).read()
        except FileNotFoundError:
            raise DamagedCheckpointError(f"checkpoint {self.folder(step)} is incomplete") from None
        if hashlib.sha256(state).hexdigest().encode() != expected:
            raise DamagedCheckpointError(f"checkpoint {self.folder(step)} fails its checksum")
        return state

    def newest_good(self) -> int:
        """Return the step of the newest valid checkpoint, or 0 if there is none."""
        steps = self._all_steps()
        for step in reversed(steps):
            try:
                self.read(step)
                return step
            except DamagedCheckpointError as error:
                log.warning("%s; falling back to %s", error, "the start" if step == steps[0] else "the one before it")
        return 0
