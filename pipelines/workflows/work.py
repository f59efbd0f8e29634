"""What every kind of stage has to answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from couplformer.user_code import Code
from data_prep.files import Location
from pipelines.runtime.cluster.capacity import Capacity
from pipelines.runtime.cluster.placement import Placement
from pipelines.runtime.tracking.parent_run import nested_under

Value = dict[str, Any]  # what the stage's command prints with --json


@dataclass(frozen=True)
class Demand:
    placement: Placement
    in_task: bool  # otherwise the stage's own task only drives workers, and stays on the workflow's node
    needs_quiet: bool = False

    def disturbs(self, other: "Demand") -> bool:
        """Tell whether this stage would spoil the other's timings. Ray keeps away only stages that ask for cores."""
        return other.needs_quiet and not self.cpus and not self.gpus

    @property
    def cpus(self) -> int:
        return self.placement.workers * self.placement.cpus

    @property
    def gpus(self) -> int:
        return self.placement.workers if self.placement.gpu else 0


NOTHING = Demand(Placement(0, 0, False), in_task=False)


@dataclass(frozen=True)
class StageContext:
    """Where one stage runs."""

    folder: Location
    demand: Demand
    tracking_uri: str
    parent_run_id: str

    @property
    def links(self) -> dict[str, str]:
        """The recipe keys that put a training run under the workflow's MLflow run."""
        return nested_under(self.tracking_uri, self.parent_run_id)


@dataclass(frozen=True)
class DoneStage:
    """What a report is told of a stage."""

    name: str
    kind: str
    folder: Location
    value: Value
    models: list[str] = field(default_factory=list)  # the saved models that it opened
    conditions: Any = None  # of an `evaluate` stage: all that decides its scores, apart from the model


class Work:
    """A stage with its references filled in. Making one checks its settings; it is then pickled for Ray."""

    marker: str  # the file in its folder without which it does not count as done
    tracks_itself = False
    code: Sequence[Code] = ()  # the user's own, which its process is sent

    def check(self) -> None:
        """Make the slower checks, which a cached stage is spared."""

    def identity(self) -> Any:
        """Return everything that its output depends on. Another identity means another folder."""
        raise NotImplementedError

    def former_identity(self) -> Any:
        """Return what version 0.2.0 took for its identity, where that was something else."""

    def extent(self) -> Any:
        """Return what may grow within the same folder."""

    def demand(self, capacity: Capacity) -> Demand:
        """Say what the stage needs of the cluster."""
        return NOTHING

    def run(self, context: StageContext) -> Value:
        """Do the work in `context.folder`."""
        raise NotImplementedError

    def output(self, folder: Location, value: Value, part: str | None) -> str:
        """Return the path that a reference to this stage stands for."""
        return folder.uri

    def recipe_of(self, value: Value | None, part: str | None) -> dict[str, Any]:
        """Return the keys that `recipe: ${STAGE}` stands for. `value` is None until this stage has run."""
        raise NotImplementedError

    def is_complete(self, folder: Location) -> bool:
        """Tell whether the folder lacks nothing. If it does, running the stage there again makes that up."""
        return True

    def local_inputs(self) -> dict[str, str]:
        """Return, by key, the paths that any node which runs the stage has to see."""
        return {}
