"""Measures the grid: each cell on every side in turn."""

import re
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import TextIO

from .cases import QUICK_HOOKS
from .cells import MEMORIES, PROGRAMS, Cell, Side
from .jobs import END_LIMIT_S, Job, Programs, gpu_mode, mps_has_served
from .results import Record, Results
from .tools import Failed, Tools
from .verdicts import Speeds, is_outrun, is_undecided

# Where skua_core_read_counters has the bytes of each route.
ROUTES = {"dmabuf": 0, "peermem": 1, "staged": 2, "host": 3, "ipc": 8, "relay": 9}
MOST_FAILURES = 3  # of one job; each costs a new start
GROUP_START_S = 5  # what the budget sets aside


@dataclass
class Plan:
    cells: list[Cell]
    sides: list[Side]
    rounds: int  # in one start of the ranks
    starts: int  # at most; the later ones are for the cells that noise could decide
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
    mode: str
    cells: list[Cell]
    environment: dict[str, str] = field(default_factory=dict)
    speeds: dict[Cell, Speeds] = field(default_factory=dict)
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

    def cells_after(self, starts: int) -> list[Cell]:
        return [cell for cell in self.cells if not starts or is_undecided(self.speeds.get(cell, {}), starts)]

    def start(self, cells: list[Cell], environment: dict[str, str]) -> None:
        """All at once, and to the end: a job that is starting would disturb the others' samples."""
        self.environment = environment
        first = {self.key(side, cell): (side, cell) for cell in cells[::-1] for side in self.sides_of(cell)}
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
        self.jobs.clear()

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

    def measure(self, cell: Cell, starts: int, until: float) -> None:
        speeds = self.speeds.setdefault(cell, {})
        for number in range(self.plan.rounds):
            if number and time.monotonic() > until:
                break
            # Every other round runs backwards, so that a drift favours nobody.
            for side in self.sides_of(cell)[:: -1 if (starts + number) % 2 else 1]:
                if starts + number > 1 and side.kind == "stock" and is_outrun(side, speeds):
                    continue
                if speed := self.sample(side, cell):
                    speeds.setdefault(side, []).append(speed)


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


def measure_once(groups: list[Group], starts: int, tools: Tools, end: float) -> None:
    """Starts each group that still has cells to measure after so many `starts`."""
    work = [(group, cells) for group in groups if (cells := group.cells_after(starts))]
    reserved, left = len(work) * GROUP_START_S, sum(len(cells) for _, cells in work)
    for group, cells in work:
        if starts and time.monotonic() + GROUP_START_S > end:
            return
        try:
            with gpu_mode(group.mode, tools.log) as environment:
                try:
                    tools.require_time()
                    group.start(cells, environment)
                    reserved -= GROUP_START_S
                    if group.mode == "mps" and group.jobs and not mps_has_served(environment):
                        raise Failed("the ranks did not reach the daemon, and would be time-sliced")
                    for cell in cells:
                        if starts and time.monotonic() > end:
                            return
                        tools.require_time()
                        group.measure(cell, starts, time.monotonic() + (end - reserved - time.monotonic()) / left)
                        left -= 1
                finally:
                    group.end()
        except Failed as error:
            group.results.add(part="failure", during="grid", config=group.mode, kind="machine", text=str(error))


def run(plan: Plan, tools: Tools, results: Results) -> None:
    end = time.monotonic() + plan.budget
    results.add(part="sides", seconds=plan.seconds, sides=[asdict(side) for side in plan.sides])
    # Host cells and start-up run beside the first GPU mode.
    first = next((cell.gpu for cell in plan.cells if cell.gpu != "-"), "sliced")
    chosen: dict[tuple[str, int], list[Cell]] = {}
    for cell in sorted(plan.cells, key=lambda cell: cell.order()[1:]):
        chosen.setdefault((first if cell.gpu == "-" else cell.gpu, cell.ranks), []).append(cell)
    groups = [Group(plan, results, tools.log, mode, cells) for (mode, _), cells in sorted(chosen.items())]
    try:
        with gpu_mode(first if plan.start_up_rounds else "sliced", tools.log) as environment:
            time_start_up(plan, tools, results, environment)
    except Failed as error:
        results.add(part="failure", during="start-up", config=first, kind="machine", text=str(error))
    for starts in range(plan.starts):
        measure_once(groups, starts, tools, end)
