"""The figures of the docs. `python -m benchmarks.plots FOLDER` draws them from the results in FOLDER."""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_PEERS = {"te": "Transformer Engine", "torchao": "torchao, compiled"}


def _matrix(results: dict[str, Any]) -> Figure:
    rows = [
        r for r in results["matrix"] if r["peers_us"].keys() & _PEERS.keys() and not r["name"].startswith("caster:")
    ]
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    series = {"mxshard": [r["us"]["call"] for r in rows]}
    series |= {label: [r["peers_us"].get(peer, float("nan")) for r in rows] for peer, label in _PEERS.items()}
    for number, (label, times) in enumerate(series.items()):
        axes.bar_label(
            axes.barh([i + 0.27 * number for i in range(len(rows))], times, 0.27, label=label), fmt=" %.0f", size=8
        )
    axes.plot([r["floor_us"] for r in rows], range(len(rows)), "k|", label="floor at copy bandwidth")
    axes.set_yticks([i + 0.27 for i in range(len(rows))], [r["name"] for r in rows])
    axes.set(xlabel="µs", title=f"16384×6144, {results['environment']['gpu']}")
    axes.invert_yaxis()
    axes.legend()
    return figure


def _scaling(results: dict[str, Any]) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    times, sizes = figure.subplots(1, 2)
    for exchange in ("seams", "grids"):
        rows = [r for r in results["scaling"] if r["exchange"] == exchange]
        worlds = [r["world"] for r in rows]
        times.loglog(worlds, [r["us"]["call"] / 1e3 for r in rows], "o-", label=f"mxshard, {exchange}")
        sizes.semilogx(worlds, [r["exchange_bytes"] / 1e6 for r in rows], "o-", label=exchange)
    times.loglog(worlds, [r["peers_us"].get("te", float("nan")) / 1e3 for r in rows], "s-", label=_PEERS["te"])
    times.loglog(worlds, [r["floor_us"] / 1e3 for r in rows], "k:", label="floor")
    for axes, label in ((times, "one rank's cast, ms"), (sizes, "all-reduce, MB")):
        axes.set_xticks(worlds, map(str, worlds))
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.set(xlabel="ranks", ylabel=label)
        axes.legend()
    figure.suptitle(f"Llama-3-8B, every weight cut evenly, {results['environment']['gpu']}")
    return figure


def _loss_curves(results: dict[str, Any]) -> Figure:
    figure = Figure((12, 3.8), layout="constrained")
    by_steps, by_time, differences = figure.subplots(1, 3)
    curves = results["loss-curves"]
    for (name, curve), style in zip(curves.items(), itertools.cycle(("-", "--", ":"))):
        steps, seconds, losses = (np.array([point[key] for point in curve]) for key in ("step", "seconds", "loss"))
        by_steps.plot(steps, losses, style, label=name)
        by_time.plot(seconds, losses, style)
        if "BF16" in curves:
            differences.plot(steps, 100 * (losses / [point["loss"] for point in curves["BF16"]] - 1), style)
    by_steps.set(xlabel="steps", ylabel="held-out loss")
    by_time.set(xlabel="seconds of training", ylabel="held-out loss")
    differences.set(xlabel="steps", ylabel="above BF16, %")
    by_steps.legend()
    figure.suptitle(f"{results['runs'][0]['parameters'] / 1e6:.0f}M parameters, {results['environment']['gpu']}")
    return figure


def _post_training(results: dict[str, Any]) -> Figure:
    figure = Figure((9, 6), layout="constrained")
    for row, (method, runs) in zip(figure.subplots(2, 2), results["post-training"].items(), strict=True):
        for axes, curve, label in zip(row, ("training", "held_out"), ("training loss", "held-out loss"), strict=True):
            for (name, run), style in zip(runs.items(), ("-", "--", ":"), strict=True):
                axes.plot(list(map(int, run[curve])), list(run[curve].values()), style, label=name)
            axes.set(xlabel="steps taken", ylabel=label, title=f"{method} at {results['rates'][method]:g}")
    figure.axes[0].legend()
    figure.suptitle(f"{results['model']}, {results['environment']['gpu']}")
    return figure


def draw(folder: Path) -> None:
    plots = {"matrix": _matrix, "scaling": _scaling, "loss-curves": _loss_curves, "post-training": _post_training}
    for file in folder.glob("*.json"):
        results = json.loads(file.read_text())
        for name, plot in plots.items():
            if name in results:
                plot(results).savefig(folder / f"{name}.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    draw(parser.parse_args().folder)
