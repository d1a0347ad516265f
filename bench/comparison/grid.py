"""Measures the grid: each cell on every side in turn."""

import re
import statistics
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import TextIO

from .cases import QUICK_HOOKS
from .cells import MEMORIES, PARITY, PROGRAMS, Cell, Side
from .jobs import END_LIMIT_S, Job, Programs, gpu_mode, mps_has_served
from .results import Record, Results
from .tools import Failed, Tools

# Where skua_core_read_counters has the bytes of each route.
ROUTES = {"dmabuf": 0, "peermem": 1, "staged": 2, "host": 3, "ipc": 8, "relay": 9}
MOST_FAILURES = 3  # of one job; each costs a new start
GROUP_START_S, START_UP_S = 5, 0.25  # what the budget sets aside
CLOSE = 0.1  # to PARITY, on either side: such a cell gets three times the rounds


@dataclass
class Plan:
    cells: list[Cell]
    sides: list[Side]
    rounds: int
    seconds: float  # of one sample
    budget: float  # rounds are dropped to stay within it
    patience: float  # for one sample
    programs: Programs
    start_up_rounds: int


def figures(cell: Cell, answers: list[list[str]]) -> Record:
    seconds, count, steps = float(answers[0][0]), int(answers[0][1]), int(answers[0][2])
    hops = 2 if cell.work == "latency" else 1
    value = count * cell.size / seconds / 1e9 if cell.metric == "gb_s" else seconds * 1e6 / hops
    carried = {route: sum(int(answer[4 + index]) for answer in answers) for route, index in ROUTES.items()}
    kernels = max(float(answer[3]) for answer in answers)
    return {cell.metric: value, "count": count, "steps": steps,
            "bytes": {route: amount for route, amount in carried.items() if amount},
            **({"compute_speed": kernels} if cell.load == "busy" else {})}


@dataclass
class Group:
    """The cells of one GPU mode and one number of ranks, and their jobs."""

    plan: Plan
    results: Results
    log: TextIO
    environment: dict[str, str]
    cells: list[Cell]
    jobs: dict[tuple[Side, str], Job] = field(default_factory=dict)
    failures: Counter[tuple[Side, str]] = field(default_factory=Counter)
    failed: set[tuple[Side, str, str, str]] = field(default_factory=set)

    def key(self, side: Side, cell: Cell) -> tuple[Side, str]:
        return side, "limit" if side.kind == "limit" else PROGRAMS[cell.work]

    def job(self, side: Side, cell: Cell) -> Job:
        key = self.key(side, cell)
        if key not in self.jobs:
            self.jobs[key] = Job(side, key[1], cell.ranks, self.plan.programs, self.environment, self.log)
        return self.jobs[key]

    def sides_of(self, cell: Cell) -> list[Side]:
        return [side for side in self.plan.sides
                if side.measures(cell) and self.failures[self.key(side, cell)] < MOST_FAILURES
                and (side, cell.load, cell.memory, cell.work) not in self.failed]

    def start(self) -> None:
        """All at once, and to the end: a job that is starting would disturb the others' samples."""
        first = {self.key(side, cell): (side, cell) for cell in self.cells[::-1] for side in self.sides_of(cell)}
        for side, cell in first.values():
            self.job(side, cell)
        for key, (side, cell) in first.items():
            try:
                self.jobs[key].wait_until_ready()
            except Failed as error:
                self.fail(side, cell, error)
                self.failures[key] = MOST_FAILURES
        for versions in {job.versions for (_, program), job in self.jobs.items() if program != "limit"}:
            self.results.add(part="versions", text=versions)

    def end(self) -> None:
        for job in self.jobs.values():
            job.ask_to_end()
        give_up = time.monotonic() + END_LIMIT_S
        for job in self.jobs.values():
            job.end(give_up)

    def fail(self, side: Side, cell: Cell, error: Failed) -> None:
        self.results.add(part="failure", during="grid", config=side.name, kind=side.kind, cell=asdict(cell),
                         text=f"{cell}: {error}")
        self.jobs.pop(self.key(side, cell)).end(0)
        self.failures[self.key(side, cell)] += 1
        self.failed.add((side, cell.load, cell.memory, cell.work))

    def sample(self, side: Side, cell: Cell) -> float | None:
        """Gives a speed."""
        buffer_bytes = max(other.buffer_bytes for other in self.cells
                           if other.memory == cell.memory and self.key(side, other) == self.key(side, cell))
        request = (f"{cell.work} {MEMORIES[cell.memory]} {cell.size} {cell.count} {int(cell.load == 'busy')}"
                   f" {self.plan.seconds} {buffer_bytes}")
        start = time.monotonic()
        try:
            found = figures(cell, self.job(side, cell).ask(request, self.plan.patience))
        except Failed as error:
            self.fail(side, cell, error)
            return None
        self.results.add(part="grid", config=side.name, **asdict(cell), **found,
                         took_s=round(time.monotonic() - start, 4))
        return float(found["gb_s"] if cell.metric == "gb_s" else 1 / found["latency_us"])

    def measure(self, cell: Cell, until: float) -> None:
        speeds: dict[Side, list[float]] = {}
        for number in range(3 * self.plan.rounds):
            if number and (time.monotonic() > until or (number >= self.plan.rounds and not is_close(speeds))):
                break
            # Every other round runs backwards, so that a drift favours nobody.
            for side in self.sides_of(cell)[:: -1 if number % 2 else 1]:
                if number > 1 and side.kind == "stock" and is_outrun(side, speeds):
                    continue
                if speed := self.sample(side, cell):
                    speeds.setdefault(side, []).append(speed)


def best_stock(speeds: dict[Side, list[float]]) -> float:
    return max((statistics.median(found) for side, found in speeds.items() if side.kind == "stock"), default=0)


def is_outrun(side: Side, speeds: dict[Side, list[float]]) -> bool:
    return max(speeds.get(side, [0])) < best_stock(speeds) / 3


def is_close(speeds: dict[Side, list[float]]) -> bool:
    best = best_stock(speeds)
    return any(abs(statistics.median(found) - PARITY * best) < CLOSE * best
               for side, found in speeds.items() if side.kind == "skua")


def time_start_up(plan: Plan, tools: Tools, results: Results, environment: dict[str, str]) -> None:
    sides = [side for side in plan.sides if side.kind != "limit"]
    for number in range(plan.start_up_rounds):
        for side in sides[:: -1 if number % 2 else 1]:
            try:
                output = tools.output([*side.launcher, "skua_grid", "start-up"],
                                      environment | QUICK_HOOKS | side.environment)
                for took in re.findall(r"^start-up (\S+)$", "\n".join(output), re.MULTILINE):
                    results.add(part="start-up", config=side.name, start_up_ms=float(took))
            except Failed as error:
                results.add(part="failure", during="start-up", config=side.name, kind=side.kind, text=str(error))
                sides.remove(side)


def run(plan: Plan, tools: Tools, results: Results) -> None:
    end, left = time.monotonic() + plan.budget, len(plan.cells)
    groups = len({(cell.gpu, cell.ranks) for cell in plan.cells if cell.gpu != "-"})
    reserved = groups * GROUP_START_S + plan.start_up_rounds * len(plan.sides) * START_UP_S
    results.add(part="sides", seconds=plan.seconds, sides=[asdict(side) for side in plan.sides])
    # Host cells run beside the first GPU mode.
    modes = list(dict.fromkeys(cell.gpu for cell in plan.cells if cell.gpu != "-")) or ["sliced"]
    for mode in modes:
        chosen = sorted((cell for cell in plan.cells if cell.gpu == mode or (cell.gpu == "-" and mode == modes[0])),
                        key=lambda cell: cell.order()[1:])
        try:
            with gpu_mode(mode, tools.log) as environment:
                for _, cells in groupby(chosen, key=lambda cell: cell.ranks):
                    group = Group(plan, results, tools.log, environment, list(cells))
                    try:
                        tools.require_time()
                        group.start()
                        reserved = max(0, reserved - GROUP_START_S)
                        if mode == "mps" and group.jobs and not mps_has_served(environment):
                            results.add(part="failure", during="grid", config=mode, kind="machine",
                                        text="the ranks did not reach the daemon, and were time-sliced")
                        for cell in group.cells:
                            tools.require_time()
                            group.measure(cell, time.monotonic() + (end - reserved - time.monotonic()) / left)
                            left -= 1
                    finally:
                        group.end()
                if mode == modes[0]:
                    time_start_up(plan, tools, results, environment)
                    reserved = max(0, reserved - plan.start_up_rounds * len(plan.sides) * START_UP_S)
        except Failed as error:
            results.add(part="failure", during="grid", config=mode, kind="machine", text=str(error))
