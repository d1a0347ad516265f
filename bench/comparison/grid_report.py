"""The grid's conclusions: as Markdown with plots, as JSON, and as a short summary."""

import json
import statistics
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

from . import plot
from .cases import START_UP_TOLERANCE_MS
from .cells import MEAN_TARGET, PARITY, TARGETS, Cell
from .markdown import MISSING, UNITS, digits, section, times, verdict
from .markdown import cell as with_spread
from .results import Figure, Record, Results, gain

SUMMARY_LIMIT = 10_000


@dataclass
class Row:
    cell: Cell
    samples: dict[str, list[Record]]  # by side
    figures: dict[str, Figure]
    gains: dict[str, float]  # of skua's sides, against the best stock

    def routes(self, side: str) -> dict[str, int]:
        return dict(sum((Counter(sample["bytes"]) for sample in self.samples.get(side, [])), Counter()).most_common())

    def route_names(self, side: str) -> str:
        """Those that carried more than control messages."""
        moved = sum(sample["count"] * sample["steps"] for sample in self.samples[side]) * self.cell.size
        return "+".join(route for route, amount in self.routes(side).items() if amount * 10 >= moved) or "UCX"

    def count(self, side: str) -> int:
        return int(statistics.median_low(sample["count"] for sample in self.samples[side]))

    def value(self, side: str) -> str:
        if side not in self.figures:
            return MISSING
        return digits(self.figures[side].median) + ("~" if self.count(side) < self.cell.count else "")

    def meets_target(self, side: str) -> bool | None:
        if side not in self.gains:
            return None
        target = TARGETS[self.cell]
        return self.gains[side] >= target.gain and (not target.gb_s or self.figures[side].median >= target.gb_s)


class GridReport:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.sides = {side["name"]: side for record in results.select(part="sides") for side in record["sides"]}
        self.ours = [name for name, side in self.sides.items() if side["kind"] == "skua"]
        self.headline = "run" if "run" in self.ours else next(iter(self.ours), "")
        samples: dict[Cell, dict[str, list[Record]]] = {}
        for record in results.select(part="grid"):
            samples.setdefault(Cell.of(record), {}).setdefault(record["config"], []).append(record)
        self.rows = [self.row(cell, samples[cell]) for cell in sorted(samples, key=self.order)]

    @staticmethod
    def order(cell: Cell) -> tuple[int, ...]:
        return cell.memory == "host", cell.gpu == "sliced", cell.load == "busy", *cell.order()

    def row(self, cell: Cell, samples: dict[str, list[Record]]) -> Row:
        figures = {side: Figure.of([sample[cell.metric] for sample in found]) for side, found in samples.items()}
        stock = [figure.median for side, figure in figures.items() if self.sides[side]["kind"] == "stock"]
        gains = {side: min(gain(cell.metric, figures[side].median, base) for base in stock)
                 for side in self.ours if stock and side in figures}
        return Row(cell, samples, figures, gains)

    def mean(self, side: str, gpu: str, load: str = "") -> tuple[float | None, int]:
        gains = [row.gains[side] for row in self.rows
                 if side in row.gains and row.cell.gpu == gpu and load in ("", row.cell.load)]
        return statistics.geometric_mean(gains) if gains else None, len(gains)

    def means(self) -> list[list[str]]:
        rows = []
        for title, gpu, load in ((f"GPU under MPS (target {MEAN_TARGET}x)", "mps", ""),
                                 ("of those, idle", "mps", "idle"), ("of those, busy", "mps", "busy"),
                                 ("GPU, time-sliced", "sliced", ""), ("host", "-", "")):
            found = [self.mean(side, gpu, load) for side in self.ours]
            if any(count for _, count in found):
                rows.append([title, *(f"{times(mean)} of {count}" for mean, count in found)])
        return rows

    def losses(self) -> list[Row]:
        losing = [row for row in self.rows if min(row.gains.values(), default=1) < PARITY]
        return sorted(losing, key=lambda row: min(row.gains.values()))

    def start_ups(self) -> list[list[str]]:
        found = {side: self.results.figure("start_up_ms", part="start-up", config=side) for side in self.sides}
        stock, rows = found.get("stock"), []
        for side, figure in found.items():
            if figure:
                growth = figure.median - stock.median if stock and side in self.ours else None
                rows.append([side, with_spread("start_up_ms", figure), MISSING if growth is None else verdict(
                    f"{growth:+.0f} ms, target under {START_UP_TOLERANCE_MS}", growth < START_UP_TOLERANCE_MS)])
        return rows

    def kernel_speeds(self) -> list[list[str]]:
        """Only under MPS: time slices take the GPU from the kernels whatever the transport does."""
        rows = []
        for side in self.sides:
            speeds = [statistics.median(sample["compute_speed"] for sample in row.samples[side]) for row in self.rows
                      if side in row.samples and (row.cell.gpu, row.cell.load) == ("mps", "busy")]
            if speeds:
                slowed = sum(speed < PARITY for speed in speeds)
                rows.append([side, f"{statistics.median(speeds):.1%}", f"{min(speeds):.1%}",
                             f"{slowed} of {len(speeds)}"])
        return rows

    def machine(self) -> str:
        versions = {part for record in self.results.select(part="versions") for part in record["text"].split(", ")}
        known = self.results.select(part="machine")[0]["text"]
        return ", ".join([known, *sorted(version for version in versions if version not in known)])

    def columns(self, row: Row) -> list[str]:
        columns = [UNITS[row.cell.metric]]
        for side in self.sides:
            figure = row.figures.get(side)
            columns.append(row.value(side) + (f" \u00b1{figure.spread:.0%}" if figure and figure.samples > 1 else ""))
        for side in self.ours:
            ratio = times(row.gains.get(side))
            ratio = f"**{ratio}**" if row.gains.get(side, 1) < PARITY else ratio
            columns.append(f"{ratio} {row.route_names(side)}" if side in row.figures else ratio)
        return columns

    def plots(self, folder: Path) -> list[str]:
        lines = []
        curves = groupby(self.rows, lambda row: (row.cell.setting, row.cell.memory, row.cell.work))
        for (setting, memory, work), found in curves:
            rows = list(found)
            cell = rows[0].cell
            if len(rows) < 3 or cell.load == "busy" or (cell.gpu == "sliced" and memory != "cuda"):
                continue
            series = {side: points for side in self.sides
                      if (points := {row.cell.size: row.figures[side].median for row in rows if side in row.figures})}
            limit = series.pop("limit", {})
            name = f"{memory}-{work}-{cell.ranks}" + f"-{cell.gpu}" * (memory != "host") + ".svg"
            title = f"{memory} {work}, {setting}"
            (folder / "plots").mkdir(exist_ok=True)
            (folder / "plots" / name).write_text(plot.chart(title, UNITS[cell.metric], series, limit), encoding="utf-8")
            lines += ["", f"![{title}](plots/{name})"]
        return ["", "## The grid against size", *lines] if lines else []

    def markdown(self, folder: Path) -> list[str]:
        if not self.sides:
            return []
        heading = ["Cell", "Unit", *self.sides, *(f"{side} / best stock" for side in self.ours)]
        targets = [[str(row.cell), *self.columns(row), verdict(str(TARGETS[row.cell]), row.meets_target(self.headline))]
                   for row in self.rows if row.cell in TARGETS]
        lines = section("Geometric means against the best stock", ["Cells", *self.ours], self.means(),
                        f"On {self.machine()}.")
        lines += section("Cells with targets", [*heading, f"Target for {self.headline}"], targets)
        lines += section(f"Cells below {PARITY}x, worst first", heading,
                         [[str(row.cell), *self.columns(row)] for row in self.losses()])
        lines += section("Start-up: `ucp_init` and a worker", ["Side", "Time", "Against stock"], self.start_ups())
        lines += section("Speed of the application's kernels, against their speed alone",
                         ["Side", "Median cell", "Worst cell", f"Cells below {PARITY:.0%}"], self.kernel_speeds())
        for setting, rows in groupby(self.rows, lambda row: row.cell.setting):
            lines += section(f"The grid: {setting}", heading, [[row.cell.name, *self.columns(row)] for row in rows])
        sides = [[name, settings_text(side)] for name, side in self.sides.items()]
        return lines + self.plots(folder) + section(
            "The grid's sides", ["Name", "Settings"], sides,
            "Medians, \u00b1 half the range of the samples. Every byte of each sample's last step was checked. After a"
            " ratio stand the routes that skua took, or UCX where it took none. ~ marks a side so slow that only a part"
            " of the window or request was timed. The limit makes the same copies by one driver call, with no"
            " transport.")

    def as_json(self) -> str:
        cells = [asdict(row.cell) | {
            "metric": row.cell.metric, "against_best_stock": row.gains,
            "sides": {side: asdict(figure) | {"count": row.count(side), "bytes": row.routes(side)}
                      for side, figure in row.figures.items()}} for row in self.rows]
        return json.dumps({"machine": self.machine(),
                           "geometric_mean_under_mps": {side: self.mean(side, "mps")[0] for side in self.ours},
                           "below_parity": [str(row.cell) for row in self.losses()], "cells": cells}, indent=1) + "\n"

    def line(self, row: Row, name: str) -> str:
        ratios = " ".join(f"{times(row.gains.get(side))}/{row.route_names(side)}" if side in row.figures else MISSING
                          for side in self.ours)
        missed = row.cell in TARGETS and row.meets_target(self.headline) is False
        target = f" MISSES {TARGETS[row.cell]}" if missed else ""
        return f"{name}: {' '.join(map(row.value, self.sides))} {UNITS[row.cell.metric]} | {ratios}{target}"

    def lines(self, rows: list[Row]) -> list[str]:
        return [line for setting, found in groupby(rows, lambda row: row.cell.setting)
                for line in (f"[{setting}]", *(self.line(row, row.cell.name) for row in found))]

    def summary(self) -> str:
        problems = [f"FAILED {record['config']}: {record['text']}" for record in self.results.select(part="failure")]
        problems += [record["text"] for record in self.results.select(part="note")]
        head = [self.machine(), *shortened(problems, 2000),
                f"Figures: {' '.join(self.sides)} | against the best stock/route: {' '.join(self.ours)}"
                " (~: a part of the window was timed)",
                *(f"Geometric mean, {title}: {', '.join(means)}" for title, *means in self.means()),
                *(f"Start-up, {' '.join(row).replace('*', '').removesuffix(' -')}" for row in self.start_ups())]
        room = SUMMARY_LIMIT - length(head) - 100
        losses = [self.line(row, str(row.cell)) for row in self.losses()]
        body = self.lines(self.rows)
        if length(body) > room - min(length(losses), 2500):
            body = shortened(self.lines([row for row in self.rows if row.cell in TARGETS]), room // 2)
        tail = [f"{len(losses)} of {len(self.rows)} cells are below {PARITY}x" + ", worst first:" * bool(losses)]
        return "\n".join([*head, *body, *tail, *shortened(losses, room - length(body))]) + "\n"


def settings_text(side: Record) -> str:
    words = [name + f"={value}" * (name != "UCX_MODULE_DIR") for name, value in side["environment"].items()]
    return " ".join(f"`{word}`" for word in [*words, *side["launcher"]])


def length(lines: list[str]) -> int:
    return sum(len(line) + 1 for line in lines)


def shortened(lines: list[str], room: int) -> list[str]:
    kept = list(lines)
    while length(kept) > room - 40 and kept:
        kept.pop()
    return kept + [f"and {len(lines) - len(kept)} more in report.md"] * (len(kept) < len(lines))
