"""Writes the last results between the markers in docs/, and draws the chart."""

import json
import re
import statistics

import matplotlib.pyplot as plt

from benchmarks.harness import BENCH, OURS, judged, markdown, number, spread

DOCS = BENCH.parent / "docs"
CHARTED = {
    "disk": ["Local disk: durable save", "Local disk: cold resume"],
    "minio": ["MinIO: save", "MinIO: cold resume"],
}


def update(sections):
    paths = {name: BENCH / f"{name}.json" for name in sections}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    if any(result["scale"] != 1 for result in results.values()):
        raise SystemExit("Some results are from a run with --scale. Run those sections again.")

    def block(found):
        if missing := set(found[1].split()) - results.keys():
            print(f"Kept the figures of {found[1]}: {min(missing)} has not run")
            return found[0]
        text = _text([results[name] for name in found[1].split()])
        return f"<!-- figures: {found[1]} -->\n{text}\n<!-- end -->"

    for page in DOCS.glob("*.md"):
        pattern = r"<!-- figures: ([\w ]+) -->.*?<!-- end -->"
        page.write_text(re.sub(pattern, block, page.read_text(), flags=re.DOTALL))
    if CHARTED.keys() <= results.keys():
        tables = {t["title"]: t for name in CHARTED for t in results[name]["tables"]}
        _draw([tables[title] for titles in CHARTED.values() for title in titles])


def _text(results):
    times = [
        ["" if i else table["title"], name, spread(seconds), str(len(seconds))]
        for result in results
        for table in result["tables"]
        for i, (name, seconds) in enumerate(table["seconds"].items())
    ]
    figures = [
        [figure["label"], number(figure["value"]) + figure["unit"], *judged(figure)]
        for result in results
        for figure in result["figures"]
    ]
    parts = [grid for result in results for grid in result["grids"]]
    parts += [markdown(["Figure", "Measured", "Target", ""], figures)] * bool(figures)
    parts += [markdown(["Case", "Contender", "Median (range)", "Rounds"], times)] * bool(times)
    return "\n\n".join(parts)


def _draw(tables):
    figure, axes = plt.subplots(2, 2, figsize=(10, 4.6), layout="constrained")
    for axis, table in zip(axes.flat, tables, strict=True):
        rows = sorted(table["seconds"].items(), key=lambda row: -statistics.median(row[1]))
        names, medians = [name for name, _ in rows], [statistics.median(t) for _, t in rows]
        reach = [
            [abs(end(t) - m) for (_, t), m in zip(rows, medians, strict=True)] for end in (min, max)
        ]
        colors = ["#1f6feb" if name.startswith(OURS) else "#adb5bd" for name in names]
        axis.bar_label(
            axis.barh(names, medians, xerr=reach, color=colors), map(number, medians), padding=4
        )
        axis.set_title(table["title"], loc="left")
        axis.margins(x=0.15)
        axis.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Seconds for 1.49 GB: median and range. Shorter is better.", fontsize=10)
    figure.savefig(DOCS / "performance.png", dpi=100)
