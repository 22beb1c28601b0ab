"""The figures of the docs. `python -m benchmarks.plots FOLDER` draws them from the results in FOLDER."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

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


def _losses(results: dict[str, Any]) -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    for axes, parallel in zip(figure.subplots(1, 2, sharey=True), ("fsdp", "zero"), strict=True):
        for precision, style in (("bf16", "-"), ("mxfp8", "--")):
            axes.plot(results["losses"][f"{parallel} {precision}"], style, linewidth=0.9, label=precision.upper())
        axes.set(xlabel="step", ylabel="loss", title={"fsdp": "FSDP2", "zero": "ZeRO"}[parallel])
        axes.legend()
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
    plots = {"matrix": _matrix, "scaling": _scaling, "losses": _losses, "post-training": _post_training}
    for file in folder.glob("*.json"):
        results = json.loads(file.read_text())
        for name, plot in plots.items():
            if name in results:
                plot(results).savefig(folder / f"{name}.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    draw(parser.parse_args().folder)
