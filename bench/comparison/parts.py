"""The parts of a run. Each adds records to the results; the report draws the conclusions."""

import json
import os
import platform
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import grid as the_grid
from .cases import KIB, MIB, NO_HOOKS, QUICK_HOOKS, UNHARMED, Case, Config, Row, curve
from .results import Results
from .tools import Failed, Tools, figures_of

MIN_ITERATIONS = 4
DEFAULT_WINDOW = 32


@dataclass
class Run:
    tools: Tools
    results: Results
    configs: list[Config]
    rows: list[Row]
    rounds: int
    seconds: float
    max_size: int
    plan: the_grid.Plan | None
    paces: dict[tuple[str, str, Case], float] = field(default_factory=dict)  # seconds for an iteration

    def of_kind(self, *kinds: str) -> list[Config]:
        return [config for config in self.configs if config.kind in kinds]

    @contextmanager
    def noting_failure(self, part: str, config: Config) -> Iterator[None]:
        try:
            yield
        except Failed as error:
            self.results.add(part="failure", during=part, config=config.name, kind=config.kind, text=str(error))

    def iterations(self, part: str, config: Config, case: Case, seconds: float) -> int:
        pace = self.paces.get((part, config.name, case)) or case.guess_seconds()
        fills_window = 2 * (case.window or DEFAULT_WINDOW) if case.test.endswith("_bw") else 0
        return max(MIN_ITERATIONS, fills_window, int(seconds / pace))

    def sample(self, part: str, config: Config, cases: list[Case], seconds: float) -> bool:
        """Times the cases in one pair of processes, and says whether all went well."""
        batch = {case: self.iterations(part, config, case, seconds) for case in cases if case.size <= self.max_size}
        if not batch:
            return False
        with self.noting_failure(part, config):
            for case, figures in self.tools.time(config, batch):
                self.paces[part, config.name, case] = case.hops / max(figures["messages_per_s"], 1)
                self.results.add(part=part, config=config.name, case=case.command(), **figures)
            if config.kind == "skua" and "UCX_TLS" in config.environment and not self.tools.carried_bytes:
                raise Failed("skua's wires carried nothing, so these figures are not skua's")
            return True
        return False

    def in_turn(self, configs: list[Config], rounds: int) -> Iterator[Config]:
        """Every other round runs backwards, so that a drift favours nobody."""
        for number in range(rounds):
            yield from configs[:: -1 if number % 2 else 1]


def describe_machine(run: Run, arguments: list[str]) -> None:
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    facts = [cpu[1] if cpu else platform.machine(), f"{os.cpu_count()} CPUs", f"Linux {platform.release()}"]
    with suppress(Failed):
        version = re.search(r"version: (\S+)", "\n".join(run.tools.output(["ucx_info", "-v"], {})))
        facts.append(f"UCX {version[1] if version else 'of unknown version'}")
        facts += run.tools.output(["skua_perftest", "--version"], {})[-1:]
        if run.tools.memory == "cuda" and shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
            facts = [gpu.replace(", ", ", driver ") for gpu in run.tools.output(query, {})[:1]] + facts
    configs = [{"name": config.name, "kind": config.kind, "environment": config.environment}
               for config in run.configs]
    run.results.add(part="machine", text=", ".join(facts), command=shlex.join(["bench/compare", *arguments]),
                    memory=run.tools.memory, timer=run.tools.timer, configs=configs)


def grid(run: Run) -> None:
    """MPI and KV-cache transfers against stock UCX's defaults; the other parts are for the staged route"""
    if run.plan:
        the_grid.run(run.plan, run.tools, run.results)


def limits(run: Run) -> None:
    """the driver's and the link's own limits, with no transport"""
    if run.tools.memory != "cuda" or not shutil.which("skua_limits"):
        run.results.add(part="note", text="No limits were measured: that takes CUDA and `skua_limits`.")
        return
    effort = str(max(1, round(run.seconds * 666)))
    with run.noting_failure("limits", Config("limits", "limits", {})):
        output = run.tools.output(["skua_limits", effort, *run.tools.cpus], {})
        run.results.add(part="limits", **json.loads(output[-1]))


def table(run: Run) -> None:
    """the rows that have targets"""
    cases = [row.case for row in run.rows]
    rivals = [config.name for config in run.of_kind("stock", "tuned")]

    def leads(config: Config, case: Case) -> bool:
        best = run.results.best(case.metric, rivals, part="table", case=case.command())
        return best is not None and best[0] == config.name

    # After the first round, a tuning runs only the rows in which it leads.
    for number, config in enumerate(run.in_turn(run.configs, run.rounds)):
        everything = config.kind != "tuned" or number < len(run.configs)
        run.sample("table", config, [case for case in cases if everything or leads(config, case)], run.seconds)


def memory(run: Run) -> None:
    """peak resident memory, each case in fresh processes"""
    for row in run.rows:
        for config in run.of_kind("stock", "skua") if row.max_rss_mib else []:
            if run.sample("memory", config, [row.case], run.seconds):
                run.results.add(part="memory", config=config.name, case=row.case.command(),
                                rss_mib=run.tools.rss_mib)


def verify(run: Run) -> None:
    """every case of the table and the curves, with each byte checked"""
    cases = [row.case for row in run.rows] + curve("tag_lat", run.max_size) + curve("tag_bw", run.max_size)
    # One pair of processes runs every test at every size, so group the cases to keep that product small.
    groups: dict[tuple[str, bool], list[Case]] = {}
    for case in cases:
        groups.setdefault((case.memory, case.size > MIB), []).append(case)
    for config in run.of_kind("skua"):
        for (placement, large), group in groups.items():
            arguments = ["--verify", "-w", "0", "-n", "2" if large else "40"]
            arguments += ["-m", group[0].memory_on(run.tools.memory)]
            arguments += ["-t", ",".join(sorted({case.test for case in group}))]
            arguments += ["-s", ",".join(map(str, sorted({case.size for case in group})))]
            with run.noting_failure("verify", config):
                lines = list(run.tools.skua_perftest(config, arguments))
                run.results.add(part="verify", config=config.name, memory=placement,
                                cases=sum(line["verified"] for line in lines))


def harm(run: Run) -> None:
    """host latency, IPC bandwidth and start-up, with skua loaded and no UCX_TLS"""
    configs = [config.without_transport_list() for config in run.of_kind("stock", "skua")]
    for config in run.in_turn(configs, run.rounds):
        run.sample("harm", config, UNHARMED, run.seconds)
    for config in configs if run.tools.memory == "cuda" else []:
        if config.kind == "skua":
            unhooked = replace(config, environment=config.environment | NO_HOOKS)
            run.sample("unhooked", unhooked, UNHARMED[:1], run.seconds)
    for config in run.in_turn(configs, run.rounds * 4):
        with run.noting_failure("harm", config):
            start = time.monotonic()
            run.tools.output(["ucx_info", "-w", "-u", "t"], config.environment | QUICK_HOOKS)
            run.results.add(part="harm", config=config.name, start_up_ms=(time.monotonic() - start) * 1e3)


def compute(run: Run) -> None:
    """transfers beside kernels that fill the GPU, timed with skua_perftest"""
    if run.tools.memory != "cuda":
        run.results.add(part="note", text="Nothing ran beside kernels: that takes CUDA.")
        return
    sizes = ",".join(str(size) for size in (8, 64 * KIB, 10 * MIB) if size <= max(8, run.max_size))
    arguments = ["--compute", "-m", "cuda", "-t", "tag_lat,tag_bw", "-s", sizes, "--duration", str(run.seconds)]
    for config in run.of_kind("stock", "skua"):
        with run.noting_failure("compute", config):
            for line in run.tools.skua_perftest(config, arguments):
                run.results.add(part="compute", config=config.name, case=Case(line["test"], line["size"]).command(),
                                test=line["test"], size=line["size"], compute_speed=line["compute_speed"],
                                **figures_of(line))


def curves(run: Run) -> None:
    """latency and bandwidth against size"""
    for test in ("tag_lat", "tag_bw"):
        for config in run.of_kind("stock", "skua"):
            run.sample("curves", config, curve(test, run.max_size), run.seconds / 4)


PARTS: dict[str, Callable[[Run], None]] = {
    part.__name__: part for part in (grid, limits, table, memory, verify, curves, compute, harm)
}
