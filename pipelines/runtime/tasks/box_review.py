"""A detector's review: its misses and false alarms, listed and drawn, and precision against recall."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageEnhance

from couplformer.tasks.detection.average_precision import SURE, Scored
from couplformer.tasks.detection.outcomes import FALSE_ALARM, FOUND, MISSED, Judged, Outcome, Ranking, judged
from data_prep.dataset import Samples
from data_prep.files import Location
from data_prep.reader import ShardReader
from pipelines.runtime.console import sheets
from pipelines.runtime.tasks import mistakes
from pipelines.runtime.tasks.close_ups import WORST_IMAGES, View, in_turn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WHOLE_SIDE = 660
CLOSE_SIDE = 216
DIMMED = 0.65  # a whole image's brightness, so that small boxes stand out
COLOURS = {FOUND: (60, 170, 255), MISSED: (255, 220, 0), FALSE_ALARM: (255, 70, 70)}  # in the order of drawing
LISTED_SCORES = [number / 20 for number in range(1, 20)]
CURVES = 9  # of the classes with the lowest AP


def write(folder: Location, images: Scored, samples: Samples, cache: int) -> None:
    classes = samples.manifest.classes
    results = [judged(truth, found) for truth, found in images]
    overall, by_class = _rankings(results, len(classes))
    table = [
        {"class": name, "objects": ranking.objects, "ap50": ranking.average_precision()} | ranking.counts(SURE)
        for name, ranking in zip(classes, by_class, strict=True)
    ]
    mistakes.write_table(folder / "classes.csv", table)
    curve = [{"min_score": score} | overall.counts(score) for score in LISTED_SCORES]
    mistakes.write_table(folder / "precision-recall.csv", curve)
    worst_first = sorted(range(len(classes)), key=lambda label: by_class[label].average_precision() or 0)
    drawn = [(classes[label], by_class[label]) for label in worst_first if by_class[label].objects]
    mistakes.write_figure(folder / "precision-recall.png", classes, lambda: _figure(overall, drawn))

    wrong = [(row, one) for row, result in enumerate(results) for one in result.outcomes if one.kind != FOUND]
    wrong.sort(key=lambda pair: _gravity(pair[1]), reverse=True)
    names = samples.source.to_pylist()
    mistakes.write_table(folder / "mistakes.csv", [_row(names[row], one, classes) for row, one in wrong])
    groups = defaultdict(list)
    for row, one in wrong:
        groups[one.label, one.kind].append((row, one))
    subjects = in_turn([groups[label, kind] for label in worst_first for kind in (MISSED, FALSE_ALARM)])
    worst = [row for row, _ in Counter(row for row, _ in wrong).most_common(WORST_IMAGES)]
    _write_pictures(folder, images, results, ShardReader(samples, cache), worst, subjects)


def _rankings(results: list[Judged], classes: int) -> tuple[Ranking, list[Ranking]]:
    objects = Counter(one.label for result in results for one in result.outcomes if one.kind != FALSE_ALARM)
    answers = [answer for result in results for answer in result.answers]
    by_label = defaultdict(list)
    for answer in answers:
        by_label[answer[0]].append(answer)
    by_class = [Ranking.of(by_label[label], objects[label]) for label in range(classes)]
    return Ranking.of(answers, objects.total()), by_class


def _gravity(one: Outcome) -> tuple[float, float]:
    """The surest mistakes come first, and of those the largest. A miss is as sure as its own score is low."""
    score = one.score or 0
    return score if one.kind == FALSE_ALARM or score >= SURE else 1 - score, one.box[2] * one.box[3]


def _row(image: str, one: Outcome, classes: list[str]) -> dict[str, Any]:
    return {
        "image": image,
        "class": classes[one.label],
        "mistake": one.kind,
        "cause": one.cause,
        "other class": None if one.other_label is None else classes[one.other_label],
        "score": one.score,
    } | dict(zip(("x", "y", "width", "height"), one.box, strict=True))


def _write_pictures(
    folder: Location,
    images: Scored,
    results: list[Judged],
    reader: ShardReader,
    worst: list[int],
    subjects: list[tuple[int, Outcome]],
) -> None:
    classes = reader.samples.manifest.classes
    whole = {}
    close = {}
    for row in sorted({*worst, *(row for row, _ in subjects)}):
        picture = next(reader.pictures([row]))
        assert isinstance(picture, Image.Image)
        name = reader.samples.source[row].as_py()
        size = images[row][0]["width"], images[row][0]["height"]
        outcomes = results[row].outcomes
        if row in worst:
            view = View.whole(size, WHOLE_SIDE)
            dimmed = ImageEnhance.Brightness(view.of(picture)).enhance(DIMMED)
            whole[row] = sheets.with_boxes(dimmed, _boxes(outcomes, view, line=2)), (name, _counted(outcomes))
        for number, (own_row, one) in enumerate(subjects):
            if own_row == row:
                view = View.around(one.box, size, CLOSE_SIDE)
                subject = sheets.Box(classes[one.label], view.place_of(one.box), COLOURS[one.kind], line=3)
                drawn = sheets.with_boxes(view.of(picture), [*_boxes(outcomes, view), subject])
                close[number] = drawn, (*_caption(one, classes), name)
    totals = _counted([one for result in results for one in result.outcomes])
    legend = [*COLOURS.items(), (f"In all, at a score of {SURE} or more: {totals}", None)]
    mistakes.write_pictures(folder / "worst-images.png", [whole[row] for row in worst], legend)
    mistakes.write_pictures(folder / "mistakes.png", [close[number] for number in sorted(close)], legend)


def _boxes(outcomes: list[Outcome], view: View, line: int = 1) -> list[sheets.Box]:
    """The mistakes lie on top, and `line` is the width of theirs."""
    return [
        sheets.Box("", view.place_of(one.box), colour, line=1 if kind == FOUND else line)
        for kind, colour in COLOURS.items()
        for one in outcomes
        if one.kind == kind
    ]


def _counted(outcomes: list[Outcome]) -> str:
    counts = Counter(one.kind for one in outcomes)
    return f"{counts[FOUND]:,} found, {counts[MISSED]:,} missed, {counts[FALSE_ALARM]:,} false alarm(s)"


def _caption(one: Outcome, classes: list[str]) -> tuple[str, str, str]:
    cause = one.cause
    if one.other_label is not None:
        cause = f"{'taken for' if one.kind == MISSED else 'is labelled'} {classes[one.other_label]}"
    score = "" if one.score is None else f", score {one.score:.2f}"
    x, y, width, height = map(round, one.box)
    return f"{one.kind.capitalize()}: {classes[one.label]}", cause + score, f"{width} x {height} at ({x}, {y})"


def _figure(overall: Ranking, classes: list[tuple[str, Ranking]]) -> "Figure":
    """`classes` come with the lowest AP first."""
    from matplotlib.figure import Figure

    from couplformer.analysis.figures import plain

    figure = Figure(figsize=(12, 4.6), layout="constrained")
    by_recall, by_score = figure.subplots(1, 2)
    curves = [(f"{name[:24]}: AP50 {ranking.average_precision():.2f}", ranking) for name, ranking in classes[:CURVES]]
    if len(classes) > 1:
        curves.append(("all classes together", overall))
    lines = []
    for _, ranking in curves:
        recall, precision = ranking.recall, ranking.precision
        recall, precision = np.append(0 * recall[:1], recall), np.append(precision[:1], precision)  # from the axis
        [line] = by_recall.plot(recall, precision, color="black" if ranking is overall else None)
        at_sure = ranking.counts(SURE)
        if at_sure["precision"] is not None:
            by_recall.plot(at_sure["recall"], at_sure["precision"], "o", color=line.get_color())
        lines.append(line)
    title = f"the {CURVES} classes of {len(classes)} with the lowest AP" if len(classes) > CURVES else None
    figure.legend(lines, [plain(name) for name, _ in curves], loc="outside left upper", title=title)
    by_recall.set(xlabel="recall", ylabel="precision", title=f"At an IoU of 0.5; dots mark a score of {SURE}")

    scores = np.linspace(0, 1, 101)
    counts = [overall.counts(score) for score in scores]
    for measure, style in (("precision", "k--"), ("recall", "k-")):
        by_score.plot(scores, np.array([one[measure] for one in counts], float), style, label=measure)
    by_score.set(xlabel="--min-score", title="All classes together")
    by_score.legend(loc="lower left")
    for axes in (by_recall, by_score):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.grid(alpha=0.3)
    return figure
