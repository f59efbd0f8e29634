"""`search: optuna`. After the random samples, Optuna proposes each further one from the scores so far.

The proposals are kept in the sweep's folder. The scores are in the trials' own folders, so Optuna's study is built
anew for each proposal, and a continued sweep knows all that the last command knew.
"""

import hashlib
import json
import math
from collections.abc import Collection, Iterator
from typing import Any

from data_prep.files import Location
from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.storage.seeds import SeedResult, mean_over_seeds
from pipelines.sweeping.definition import Distribution, Sweep
from pipelines.sweeping.trials import Sample, Trial, random_samples, rounded, trial_count, trials_of_sample
from pipelines.sweeping.versions import for_current_code

PROPOSALS = "proposals.json"


class Search:
    """A sweep's samples so far, with their trials. A random search has none to add."""

    def __init__(self, sweep: Sweep, listed: list[Trial], folder: Location) -> None:
        """`listed` are the trials of the random samples."""
        self.sweep = sweep
        self.listed = listed
        self.folder = folder
        self.file = folder / PROPOSALS
        self.metric = metric_named(sweep.report.metrics[0])
        self.results: dict[str, dict[str, Any]] = {}  # of the trials that have been seen to finish
        self.names: dict[str, list[list[str]]] = {}  # by sample, since making its trials takes a while
        self.proposals: list[dict[str, Any]] = []  # each has `values`, and `refused` if they make no valid trial
        if sweep.search == "optuna" and self.file.is_file():
            self.proposals = self.file.read_json().get(self._key(), [])[: sweep.samples - sweep.random_samples]

    @property
    def samples_left(self) -> int:
        if self.sweep.search != "optuna":
            return 0
        return self.sweep.samples - self.sweep.random_samples - len(self.proposals)

    @property
    def trials_left(self) -> int:
        """Count the trials that the samples yet to be proposed will have."""
        return self.samples_left * trial_count(self.sweep) // self.sweep.samples

    @property
    def accepted(self) -> list[Sample]:
        return [proposal["values"] for proposal in self.proposals if "refused" not in proposal]

    def trials(self) -> list[Trial]:
        return [for_current_code(one, self.folder) for one in with_samples(self.sweep, self.listed, self.accepted)]

    def trials_of(self, sample: Sample) -> list[Trial]:
        return [for_current_code(one, self.folder) for one in trials_of_sample(self.sweep, self.listed, sample)]

    def propose(self, running: Collection[str]) -> Sample:
        """Ask Optuna for the next sample. `running` names the trials that are still to end."""
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        spaces = self.sweep.sample
        scored: list[tuple[Sample, float | None]] = []
        in_progress = []
        for sample in [*random_samples(self.sweep), *self.accepted]:
            names = self._names_by_setting(sample)
            if any(name in running for seeds in names for name in seeds):
                in_progress.append(sample)
            else:
                scored.append((sample, self._score(names)))
        scored += [(proposal["values"], None) for proposal in self.proposals if "refused" in proposal]

        # With `constant_liar`, Optuna keeps away from the samples in progress, which are asked for again below.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=self.sweep.random_samples, seed=len(self.proposals), constant_liar=True
        )
        searcher = OptunaSearch(
            {key: _for_optuna(distribution) for key, distribution in spaces.items()},
            self.metric.name,
            "min" if self.metric.lower_is_better else "max",
            points_to_evaluate=[self._point(sample) for sample in in_progress],
            sampler=sampler,
        )
        for sample, score in scored:  # Optuna ranks a pruned sample below every scored one
            searcher.add_evaluated_point(self._point(sample), score, pruned=score is None)
        for number in range(len(in_progress)):
            searcher.suggest(f"running-{number}")
        point = searcher.suggest("new")
        return {key: _value(distribution, point[key]) for key, distribution in spaces.items()}

    def record(self, sample: Sample, refused: str | None = None) -> None:
        """Store a proposal. This comes before its trials start, so that no trial's folder is ever orphaned."""
        self.proposals.append({"values": sample} | ({"refused": refused} if refused else {}))
        stored = self.file.read_json() if self.file.is_file() else {}
        self.file.write_json(stored | {self._key(): self.proposals})

    def _key(self) -> str:
        """Name what was searched. With other distributions, or for another metric, the search starts again."""
        spaces = {key: distribution.model_dump(exclude_none=True) for key, distribution in self.sweep.sample.items()}
        facts = json.dumps([spaces, self.sweep.random_samples, self.metric.name], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def _point(self, sample: Sample) -> dict[str, Any]:
        """Put a sample in Optuna's terms. A choice is its number, since Optuna takes no list as a value."""
        point: dict[str, Any] = {}
        for key, distribution in self.sweep.sample.items():
            if distribution.choice:
                point[key] = [*map(json.dumps, distribution.choice)].index(json.dumps(sample[key]))
            else:
                low, high = distribution.bounds
                point[key] = min(max(sample[key], low), high)  # rounding may have taken it outside
        return point

    def _names_by_setting(self, sample: Sample) -> list[list[str]]:
        """Name the sample's trials: a list of seeds for each condition and grid point."""
        if (key := json.dumps(sample)) not in self.names:
            settings: dict[str, list[str]] = {}
            for trial in self.trials_of(sample):
                settings.setdefault(json.dumps(trial.axes), []).append(trial.name)
            self.names[key] = list(settings.values())
        return self.names[key]

    def _score(self, names: list[list[str]]) -> float | None:
        """Return the best setting's mean over its finished seeds, by which the sweep also chooses its best trial."""
        means = [mean_over_seeds(self._finished(seeds), self.metric.name)[0] for seeds in names]
        finite = [mean for mean in means if mean is not None and math.isfinite(mean)]
        return (min if self.metric.lower_is_better else max)(finite, default=None)

    def _finished(self, names: list[str]) -> Iterator[SeedResult]:
        for name in names:
            if name not in self.results and (result := RunFolder(self.folder / name).result()):
                self.results[name] = result
            if name in self.results and not self.results[name]["stopped_early"]:
                yield SeedResult(name, "finished", self.results[name])


def with_samples(sweep: Sweep, listed: list[Trial], samples: list[Sample]) -> list[Trial]:
    """Add the trials of further samples to `listed`. A sample that repeats another adds none."""
    trials = {trial.name: trial for trial in listed}
    for sample in samples:
        for trial in trials_of_sample(sweep, listed, sample):
            trials.setdefault(trial.name, trial)
    return list(trials.values())


def _for_optuna(distribution: Distribution) -> Any:
    from optuna import distributions

    if distribution.choice:
        return distributions.CategoricalDistribution(range(len(distribution.choice)))
    if distribution.randint:
        return distributions.IntDistribution(*distribution.randint)
    return distributions.FloatDistribution(*distribution.bounds, log=bool(distribution.loguniform))


def _value(distribution: Distribution, proposed: Any) -> Any:
    if distribution.choice:
        return distribution.choice[proposed]
    return int(proposed) if distribution.randint else rounded(proposed)
