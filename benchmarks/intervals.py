"""How often the 95% intervals hold the truth, in a seeded simulation of images that come in groups.

python benchmarks/intervals.py [--repeats 500]
"""

import argparse
from collections import defaultdict
from dataclasses import replace

import numpy as np

from couplformer.tasks.classification.scores import Answers, by_image
from couplformer.tasks.operating_point import Target, threshold_for
from couplformer.tasks.uncertainty import differences, intervals
from pipelines.runtime.console import tables

CLASSES = ["good", "crack", "dent"]
SHARES = [0.6, 0.25, 0.15]
SHOWN = ("top1", "macro_f1", "pr_auc", "recall", "false_positive_rate")
WHOLE_POPULATION = 100_000  # groups


def simulated(random: np.random.Generator, count: int) -> tuple[Answers, Answers, np.ndarray]:
    """Draw groups of 1 to 9 siblings, which share their class and most of their error, and two models' answers."""
    groups = np.repeat(np.arange(count), random.integers(1, 10, count))
    labels = random.choice(len(CLASSES), count, p=SHARES)[groups]

    def noise() -> np.ndarray:
        return 0.9 * random.normal(size=(count, 3))[groups] + 0.4 * random.normal(size=(len(groups), 3))

    def answers(logits: np.ndarray) -> Answers:
        odds = np.exp(logits)
        log_odds = logits - np.log(odds.sum(1, keepdims=True) - odds)
        unused = np.zeros(len(labels))
        return Answers(labels, logits.argmax(1), unused, unused, log_odds, negative=0)

    logits = 2.2 * np.eye(3)[labels] + noise()
    return answers(logits), answers(logits + 0.6 * noise()), groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=500)
    repeats = parser.parse_args().repeats
    random = np.random.default_rng(0)
    everyone, everyone_old, _ = simulated(random, WHOLE_POPULATION)
    truth = by_image(everyone, CLASSES).weighted(np.ones(len(everyone.labels)))
    true_gain = truth["top1"] - 100 * np.mean(everyone_old.predicted == everyone.labels)
    flagged_margins = everyone.margins(0)[everyone.labels > 0]

    rows = []
    for count in (30, 100, 300):
        held = defaultdict(list)
        for _ in range(repeats):
            new, old, groups = simulated(random, count)
            found = intervals(by_image(new, CLASSES), groups)
            for name in SHOWN:
                held[name].append(found[name][0] <= truth[name] <= found[name][1])

            threshold = threshold_for(Target(recall=0.95), new.labels > 0, new.margins(0))
            true_recall = np.mean(flagged_margins > np.log(threshold / (1 - threshold)))
            # Without the log-odds there is no PR-AUC, which takes most of the time.
            after, before, chosen = (
                by_image(replace(one, log_odds=one.log_odds[:, :0]), CLASSES)
                for one in (new, old, new.at_threshold(threshold))
            )
            low, high = intervals(chosen, groups)["recall"]
            held["recall where 95% was chosen"].append(low <= true_recall <= high)
            gain = differences(after, before, groups)["top1"]
            assert gain.low is not None and gain.high is not None
            held["difference in top1"].append(gain.low <= true_gain <= gain.high)
        rows.append({"groups": count} | {name: f"{100 * np.mean(hits):.1f}" for name, hits in held.items()})
    print(tables.markdown(rows))


if __name__ == "__main__":
    main()
