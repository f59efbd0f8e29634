"""What every kind of stage has to answer."""

from dataclasses import dataclass
from typing import Any

from data_prep.files import Location
from pipelines.runtime.cluster.capacity import Capacity
from pipelines.runtime.cluster.placement import Placement

Value = dict[str, Any]  # what the stage's command prints with --json


@dataclass(frozen=True)
class Demand:
    placement: Placement
    in_task: bool  # otherwise the stage's own task only drives workers, and stays on the workflow's node
    needs_quiet: bool = False

    def disturbs(self, other: "Demand") -> bool:
        """Ray keeps others off the cores that a stage has asked for, but not those that ask for none."""
        return other.needs_quiet and not any(self.totals)

    @property
    def totals(self) -> tuple[int, int]:
        """CPU cores and GPUs."""
        return self.placement.workers * self.placement.cpus, self.placement.workers * self.placement.gpu


NOTHING = Demand(Placement(0, 0, False), in_task=False)


@dataclass(frozen=True)
class StageContext:
    """Where one stage runs."""

    folder: Location
    demand: Demand
    tracking_uri: str
    parent_run_id: str


class Work:
    """A stage with its references filled in. Making one checks its settings; it is then pickled for Ray."""

    marker: str  # the file in its folder without which it does not count as done
    tracks_itself = False

    def check(self) -> None:
        """The slower checks, which a cached stage is spared."""

    def identity(self) -> Any:
        """Everything that its output depends on. Another identity means another folder."""
        raise NotImplementedError

    def extent(self) -> Any:
        """What may grow within the same folder."""

    def demand(self, capacity: Capacity) -> Demand:
        return NOTHING

    def run(self, context: StageContext) -> Value:
        raise NotImplementedError

    def output(self, folder: Location, value: Value, part: str | None) -> str:
        """What a reference to this stage stands for."""
        return folder.uri

    def is_complete(self, folder: Location) -> bool:
        """If not, running it again in the same folder makes up what is missing."""
        return True

    def local_inputs(self) -> dict[str, str]:
        """By key, the paths that any node which runs it has to see."""
        return {}
