"""The raw results: one JSON object a line, written as soon as it is known."""

import json
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from .cells import Cell

Record = dict[str, Any]

LOWER_IS_BETTER = ("latency_us", "start_up_ms", "rss_mib")


class Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Figure:
    median: float
    spread: float  # half the range of the samples, as a share of the median
    samples: int

    @classmethod
    def of(cls, values: list[float]) -> "Figure":
        median = statistics.median(values)
        return cls(median, (max(values) - min(values)) / 2 / median, len(values))


def gain(metric: str, value: float, base: float) -> float:
    """How many times better `value` is than `base`."""
    return base / value if metric in LOWER_IS_BETTER else value / base


def topic(record: Record) -> Cell | str | None:
    """What a later run's record replaces."""
    part = record.get("during", record["part"])
    if record["part"] == "grid" or "cell" in record:
        return Cell.of(record.get("cell", record))
    if part in ("machine", "sides", "versions", "note", "grid"):
        return None
    return "start-up" if part == "start-up" else "staged"


class Results:
    def __init__(self, file: TextIO | None = None) -> None:
        self.records: list[Record] = []
        self._file = file
        self._start = time.monotonic()

    @classmethod
    def read(cls, path: Path) -> "Results":
        results = cls()
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line, parse_constant=int)  # which refuses NaN and Infinity
            except ValueError:
                if not line.strip() or number == len(lines):  # a killed run may end in half a line
                    continue
                record = None
            if not isinstance(record, dict) or "part" not in record:
                raise Unreadable(f"{path}, line {number}: not a result of this program")
            results.records.append(record)
        if not results.select(part="machine"):
            raise Unreadable(f"{path} holds no run")
        if len(results.select(part="machine")) > 1:
            raise Unreadable(f"{path} holds several runs, and only ratios within one run count")
        return results

    def merge(self, later: "Results") -> None:
        """Only ratios within one run count, so each cell comes whole from one run. So do the staged parts."""
        topics = {topic(record) for record in later.records}
        ours, theirs = (results.select(part="machine")[0] for results in (self, later))
        machine = (theirs if "staged" in topics else ours) | {
            key: "; ".join(dict.fromkeys([ours[key], theirs[key]])) for key in ("command", "text")}
        kept = [record for record in self.records if topic(record) is None or topic(record) not in topics]
        self.records = [machine, *(record for record in kept + later.records if record["part"] != "machine")]

    def add(self, **record: Any) -> None:
        self.records.append(record)
        if self._file:
            print(json.dumps(record), file=self._file, flush=True)
        if record["part"] in ("grid", "sides", "start-up"):  # too many to follow
            return
        shown = (f"{key}={value:.4g}" if isinstance(value, float) else str(value)
                 for key, value in record.items() if isinstance(value, (str, float)))
        print(f"[{time.monotonic() - self._start:5.1f} s]", *shown, file=sys.stderr, flush=True)

    def select(self, **wanted: Any) -> list[Record]:
        return [r for r in self.records if all(r.get(key) == value for key, value in wanted.items())]

    def figure(self, metric: str, **wanted: Any) -> Figure | None:
        values = [record[metric] for record in self.select(**wanted) if record.get(metric)]
        return Figure.of(values) if values else None

    def best(self, metric: str, configs: list[str], **wanted: Any) -> tuple[str, Figure] | None:
        found = [(name, figure) for name in configs if (figure := self.figure(metric, config=name, **wanted))]
        return max(found, key=lambda pair: gain(metric, pair[1].median, 1)) if found else None
