"""A benchmark as a Markdown table, which also reads well in a terminal, and as plots against resolution."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

Row = dict[str, Any]
REPORT_FILES = ("benchmark.json", "benchmark.md", "resolution.png", "resolution.pdf")
MARKERS = "os^Dv"
DASHES = ("-", "--", ":", "-.")
NOISY = 1.25  # two measures of the same thing that differ by this factor cannot both be believed

# A heading -> the key that must have a value, and how to show the row
COLUMNS: dict[str, tuple[str, Callable[[Row], str]]] = {
    "model": ("model", lambda row: _escaped(row["model"])),
    "mode": ("mode", lambda row: row["mode"] + ("" if row["precision"] == "fp32" else f" {row['precision']}")),
    "back end": ("backend", "{backend}".format_map),
    "input": ("batch", "{batch}x{height}x{width}".format_map),
    "M params": ("parameters", lambda row: f"{row['parameters'] / 1e6:.1f}"),
    "GMAC": ("macs", lambda row: f"{row['macs'] / 1e9:.3g}"),
    "ms/batch": ("status", lambda row: f"{row['median_ms']:.1f}" if row["status"] == "ok" else row["status"]),
    "p95": ("p95_ms", "{p95_ms:.1f}".format_map),
    "spread": ("spread", "{spread:.0%}".format_map),
    "ms/image": ("ms_per_image", "{ms_per_image:.2f}".format_map),
    "images/s": ("images_per_second", "{images_per_second:.1f}".format_map),
    "speed-up": ("speedup", "{speedup:.2f}x".format_map),
    "over best": ("speedup_over_best", "{speedup_over_best:.2f}x".format_map),
    "floor": ("floor_share", "{floor_share:.0%}".format_map),
    "peak MiB": ("peak_memory_mib", "{peak_memory_mib:.0f}".format_map),
    "kept MiB/image": ("kept_mib_per_image", "{kept_mib_per_image:.1f}".format_map),
}


def table(result: dict[str, Any]) -> str:
    hardware = ", ".join(f"{key} {value}" for key, value in result["hardware"].items())
    legend = f"Speed-ups are over {result['baseline']}, the median of {result['repeats']} interleaved rounds."
    warnings = [f"Warning: {_escaped(warning)}" for warning in noise_warnings(result)]
    lines = [*row_lines(result["rows"]), ""]
    if figures := result.get("headline"):
        lines += [
            *markdown({"compared with Swin-T": list(figures), "Couplformer-T, merge=mean": list(figures.values())}),
            "",
        ]
    return "\n".join([*lines, legend, hardware, *warnings])


def noise_warnings(result: dict[str, Any]) -> list[str]:
    """Name the rows whose timings contradict each other, as they do when something else uses the machine."""
    warnings = []
    for row in result["rows"]:
        if doubt := _doubt(row, _baseline_of(row, result)):
            case = "{model} ({mode}, {precision}, {batch}x{height}x{width})".format_map(row)
            warnings.append(f"{case} is noisy: {doubt}. Measure again on an idle machine, or with more --repeats.")
    return warnings


def _baseline_of(row: Row, result: dict[str, Any]) -> Row | None:
    """Find the row that this row's speed-up is over."""
    wanted = {key: row[key] for key in ("precision", "batch", "height", "width")}
    wanted |= {"model": result["baseline"], "mode": row.get("baseline_mode")}
    return next((other for other in result["rows"] if wanted.items() <= other.items()), None)


def _doubt(row: Row, baseline: Row | None) -> str | None:
    if baseline:
        # The speed-up compares round with round, and images/s pools all rounds. On a steady machine they agree.
        pooled = row["images_per_second"] / baseline["images_per_second"]
        if max(pooled / row["speedup"], row["speedup"] / pooled) > NOISY:
            return f"its speed-up is {row['speedup']:.2f}x round by round, but {pooled:.2f}x by images/s"
        low, high = row["speedup_quartiles"]
        if high > NOISY * low:
            return f"the middle half of its rounds have speed-ups from {low:.2f}x to {high:.2f}x"
    if row.get("spread", 0) > NOISY - 1:
        return f"its times spread by {row['spread']:.0%}"
    return None


def _escaped(text: str) -> str:
    return re.sub(r"([\\|<>*`\[])", r"\\\1", text)


def row_lines(rows: list[Row]) -> list[str]:
    columns = {}
    for heading, (key, show) in COLUMNS.items():
        columns[heading] = ["" if row.get(key) is None else show(row) for row in rows]
    return markdown(columns)


def markdown(columns: dict[str, list[str]]) -> list[str]:
    """Lay out a table's lines, leaving out the columns that are empty."""
    padded = []
    for heading, cells in columns.items():
        if any(cells):
            width = max(map(len, [heading, *cells]))
            padded.append([cell.ljust(width) for cell in (heading, "-" * width, *cells)])
    return [f"| {' | '.join(line)} |" for line in zip(*padded, strict=True)]


def write_report(result: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "benchmark.json").write_text(json.dumps(result, indent=2))
    (folder / "benchmark.md").write_text(table(result) + "\n")
    try:
        figure = resolution_figure(result["rows"])
    except ImportError:
        log.warning("matplotlib is not installed, so there are no plots")
        return
    if figure:
        from matplotlib import rc_context

        figure.savefig(folder / "resolution.png", dpi=110)
        with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
            figure.savefig(folder / "resolution.pdf")


def resolution_figure(rows: list[Row], colours: dict[str, str] | None = None) -> Any:
    """Draw time and memory against the image size, or return None if there is only one size."""
    if len({(row["height"], row["width"]) for row in rows}) == 1:
        return None
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

    measures = {"ms_per_image": "time per image (ms)", "peak_memory_mib": "peak memory (MiB)"}
    measures = {key: title for key, title in measures.items() if any(row.get(key) for row in rows)}
    if not measures:
        return None
    lines: dict[tuple[str, ...], list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["height"] * row["width"]):
        lines.setdefault((row["model"], row["mode"], row["precision"], f"batch {row['batch']}"), []).append(row)
    models = dict.fromkeys(name[0] for name in lines)
    colours = colours or {model: f"C{number}" for number, model in enumerate(models)}
    variants = list(dict.fromkeys(name[1:] for name in lines))
    sizes = {row["height"] * row["width"]: f"{row['height']}x{row['width']}" for row in rows}

    figure = Figure(figsize=(9, 3.6 + 0.2 * len(lines)), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures.items(), strict=True):
        for name, line in lines.items():
            points = [(row["height"] * row["width"], row[key]) for row in line if row.get(key)]
            variant = variants.index(name[1:])
            style = MARKERS[variant % len(MARKERS)] + DASHES[variant % len(DASHES)]
            label = ", ".join(name).replace("$", r"\$")
            axes.plot([x for x, _ in points], [y for _, y in points], style, color=colours[name[0]], label=label)
        axes.set(xscale="log", yscale="log", xlabel="image size (pixels)", ylabel=title)
        axes.set_xticks(list(sizes), list(sizes.values()))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter(), minor_formatter=NullFormatter()
        )
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", frameon=False)
    return figure
