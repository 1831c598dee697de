"""The fleet's result as a bar chart."""

import io
from collections.abc import Mapping, Sequence


def draw(groups: Sequence[str], seconds: Mapping[str, Sequence[float]]) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(seconds)
    for number, (name, row) in enumerate(seconds.items()):
        places = [group + (number + 0.5) * width - 0.425 for group in range(len(groups))]
        axes.bar_label(axes.bar(places, row, width, label=name), fmt="%.1f", fontsize=8)
    axes.set(yscale="log", ylabel="seconds", title="p95 time to first token, on 16 simulated servers")
    axes.set_xticks(range(len(groups)), groups)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(seconds), frameon=False, fontsize=9)
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})
    return out.getvalue()
