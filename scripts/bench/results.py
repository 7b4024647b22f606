"""Results as JSON, and the tables and the chart that are made from it. Run it to make those again."""

import json
import re
import statistics
from pathlib import Path

DOCS_JSON = Path(__file__).resolve().parents[2] / "docs" / "benchmarks.json"
# Each panel's title, with the section and the start of the title of its table.
_PANELS = {
    "Load, warm cache": ("load", "Warm cache"),
    "Load, cold cache": ("load", "Cold cache"),
    "Save, until it is on the disk": ("save", "Save"),
}


def markdown(table):
    lines = [f"**{table['title']}**", "", "| | Seconds (least to most) | GB/s | Against the first | Extra MiB |"]
    lines.append("|---|---|---|---|---|")
    for row in table["rows"]:
        if not (seconds := row["seconds"]):
            lines.append(f"| {row['name']} | not run: {row['absent']} | | | |")
            continue
        places = 4 if _median(row) < 0.05 else 3
        spread = f" ({min(seconds):.{places}f} to {max(seconds):.{places}f})" if len(seconds) > 1 else ""
        rate = f"{row['nbytes'] / _median(row) / 1e9:.2f}" if row["nbytes"] else ""
        ratio = _cost(row) / _cost(table["rows"][0])
        extra = "" if row["extra_bytes"] is None else f"{row['extra_bytes'] / 2**20:,.0f}"
        lines.append(f"| {row['name']} | {_median(row):.{places}f}{spread} | {rate} | {ratio:.2f}x | {extra} |")
    return "\n".join(lines) + "\n"


def record(path, name, section):
    sections = json.loads(path.read_text()) if path.exists() else {}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted((sections | {name: section}).items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def update_docs():
    """Replace what lies between `<!-- section -->` and `<!-- end -->` in the page, and draw the chart."""
    sections, page = json.loads(DOCS_JSON.read_text()), DOCS_JSON.with_suffix(".md")

    def tables(match):
        if not (section := sections.get(match[1])):
            return match[0]
        return f"<!-- {match[1]} -->\n" + "\n".join(map(markdown, section["tables"])) + "<!-- end -->"

    page.write_text(re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", tables, page.read_text(), flags=re.DOTALL))
    draw(sections, DOCS_JSON.with_name("speed.svg"))


def draw(sections, path):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.hashsalt": "zeroload", "svg.fonttype": "none", "font.size": 9})
    panels = {}
    for title, (name, start) in _PANELS.items():
        for table in sections.get(name, {"tables": []})["tables"]:
            if table["title"].startswith(start):
                panels.setdefault(title, sorted((row for row in table["rows"] if row["seconds"]), key=_median))
    if not panels:
        return
    heights = [len(rows) for rows in panels.values()]
    figure = Figure((7.5, 0.2 * sum(heights) + 0.45 * len(panels) + 0.3), layout="constrained")
    plots = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for plot, (title, rows) in zip(plots, panels.items(), strict=True):
        names = [row["name"] for row in rows]
        colours = ["#0969da" if "zeroload" in n else "#d0d7de" if n.startswith("limit") else "#8c959f" for n in names]
        bars = plot.barh(names, list(map(_median, rows)), color=colours)
        plot.bar_label(bars, fmt="%.2f s", padding=3)
        plot.set_title(title, loc="left", fontweight="bold")
        plot.set(xticks=[], xlim=(0, 1.12 * _median(rows[-1])), ylim=(len(rows) - 0.5, -0.5))
        plot.tick_params(length=0)
        plot.spines[:].set_visible(False)
    figure.suptitle("A 1 GB model on 2 CPU ranks. Shorter is faster.")
    figure.savefig(path, metadata={"Date": None})


def _median(row):
    return statistics.median(row["seconds"])


def _cost(row):
    return _median(row) / (row["nbytes"] or 1)


if __name__ == "__main__":
    update_docs()
