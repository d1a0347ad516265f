"""Runs the measuring programs, each with a time limit, and reads what they print."""

import json
import os
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from .cases import Case, Config
from .results import Record

SILENCE_LIMIT_S = 20
CSV_ROW = re.compile(r"case(\d+),")
CARRIED = re.compile(r"skua bytes:((?: \w+=\d+)+)")


class Failed(Exception):
    pass


class OutOfTime(Exception):
    pass


def inherited_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items()
            if name not in ("UCX_TLS", "UCX_MODULE_DIR", "UCX_PLUGIN_PATH")}


class Process:
    """A program whose output is read by line, and which is ended with its children on leaving `with`."""

    def __init__(self, command: list[str], environment: dict[str, str], log: TextIO, deadline: float,
                 read_output: bool = True) -> None:
        print("$", *(f"{name}={value}" for name, value in environment.items()), *command, file=log, flush=True)
        self._name = command[0]
        self._log = log
        self._deadline = deadline
        self._complaint = ""
        self._child = subprocess.Popen(command, env=inherited_environment() | environment, stdin=subprocess.DEVNULL,
                                       stdout=subprocess.PIPE if read_output else log,
                                       stderr=subprocess.STDOUT, start_new_session=True)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        if self._child.returncode is None:
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.communicate()

    def running(self) -> bool:
        return self._child.poll() is None

    def lines(self) -> Iterator[str]:
        assert self._child.stdout
        pending = b""
        while True:
            patience = min(SILENCE_LIMIT_S, self._deadline - time.monotonic())
            if patience <= 0 or not select.select([self._child.stdout], [], [], patience)[0]:
                raise self._timed_out()
            piece = os.read(self._child.stdout.fileno(), 65536)
            if not piece:
                return
            *complete, pending = (pending + piece).split(b"\n")
            for raw in complete:
                line = raw.decode(errors="replace")
                print(line, file=self._log, flush=True)
                if not self._complaint and re.search(r"ERROR|Caught signal|^skua_\w+: ", line):
                    self._complaint = line.split("ERROR")[-1].strip()
                yield line

    def wait(self) -> float:
        """Gives the peak of resident memory in MiB."""
        give_up = min(self._deadline, time.monotonic() + SILENCE_LIMIT_S)
        while not (ended := os.wait4(self._child.pid, os.WNOHANG))[0]:
            if time.monotonic() > give_up:
                raise self._timed_out()
            time.sleep(0.001)
        self._child.returncode = os.waitstatus_to_exitcode(ended[1])
        if self._child.returncode != 0:
            raise self.failure(f"ended with status {self._child.returncode}")
        return float(ended[2].ru_maxrss) / 1024

    def failure(self, what: str) -> Failed:
        return Failed(f"{self._name} {what}" + f": {self._complaint}" * bool(self._complaint))

    def _timed_out(self) -> Exception:
        if time.monotonic() >= self._deadline:
            return OutOfTime()
        return self.failure(f"was silent for {SILENCE_LIMIT_S} s")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """ucx_perftest takes the first connection for its client, so we cannot ask by connecting."""
    return f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


class Tools:
    def __init__(self, memory: str, timer: str, log: TextIO, time_limit: float | None) -> None:
        self.memory = memory
        self.timer = timer
        self.log = log
        self._deadline = time.monotonic() + (time_limit or float("inf"))
        # Away from CPU 0's interrupts and from each other's hyperthread, where there is room.
        cpus = sorted(os.sched_getaffinity(0))
        self.cpus = [str(cpu) for cpu in (cpus[2:5:2] if len(cpus) > 4 else (cpus[0], cpus[-1]))]
        self.rss_mib = 0.0  # the larger side's, in the latest call of time()
        self.carried_bytes: int | None = None  # by skua's wires, likewise

    def require_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime()

    def start(self, command: list[str], environment: dict[str, str], read_output: bool = True) -> Process:
        self.require_time()
        return Process(command, environment, self.log, self._deadline, read_output)

    def output(self, command: list[str], environment: dict[str, str]) -> list[str]:
        with self.start(command, environment) as process:
            lines = list(process.lines())
            process.wait()
        return lines

    def skua_perftest(self, config: Config, arguments: list[str]) -> Iterator[Record]:
        command = ["skua_perftest", "--local", "--json", "-c", ",".join(self.cpus), *arguments]
        with self.start(command, config.environment) as process:
            for line in process.lines():
                if line.startswith('{"test"'):
                    yield json.loads(line)
            process.wait()

    def time(self, config: Config, batch: dict[Case, int]) -> Iterator[tuple[Case, Record]]:
        """Runs each case for its number of iterations."""
        self.rss_mib, self.carried_bytes = 0, None
        timer = self._time_with_ucx if self.timer == "ucx_perftest" else self._time_with_skua
        return timer(config, batch)

    def _flags(self, case: Case, iterations: int) -> list[str]:
        flags = f"-t {case.test} -m {case.memory_on(self.memory)} -s {case.size} -n {iterations}"
        return (flags + f" -w {max(iterations // 2, 7)}" + f" -O {case.window}" * bool(case.window)).split()

    def _time_with_skua(self, config: Config, batch: dict[Case, int]) -> Iterator[tuple[Case, Record]]:
        for case, iterations in batch.items():
            for line in self.skua_perftest(config, self._flags(case, iterations)):
                self.rss_mib = max(self.rss_mib, line["max_rss_mib"])
                self.carried_bytes = (self.carried_bytes or 0) + sum(line["bytes"].values())
                yield case, figures_of(line)

    def _time_with_ucx(self, config: Config, batch: dict[Case, int]) -> Iterator[tuple[Case, Record]]:
        missing = dict(enumerate(batch))
        environment = config.environment | ({"UCX_SKUA_STATS": "y"} if config.kind == "skua" else {})
        port = free_port()
        with tempfile.NamedTemporaryFile("w", prefix="skua-batch-") as file:
            for number, case in missing.items():
                print(f"case{number}", *self._flags(case, batch[case]), file=file, flush=True)
            command = ["ucx_perftest", "-p", str(port), "-b", file.name, "-f", "-v", "-c"]
            with self.start([*command, self.cpus[1]], environment, read_output=False) as server:
                give_up = time.monotonic() + SILENCE_LIMIT_S
                while not is_listening(port):
                    if not server.running() or time.monotonic() > give_up:
                        raise server.failure("did not start as a server")
                    time.sleep(0.01)
                with self.start([*command, self.cpus[0], "127.0.0.1"], environment) as client:
                    for line in client.lines():
                        if row := CSV_ROW.match(line):
                            case = missing.pop(int(row[1]))
                            yield case, csv_figures(case, line)
                        elif carried := CARRIED.search(line):
                            self.carried_bytes = sum(map(int, re.findall(r"\d+", carried[1])))
                    self.rss_mib = max(client.wait(), server.wait())
        if missing:
            raise client.failure(f"gave no result for {len(missing)} of {len(batch)} cases")


def csv_figures(case: Case, line: str) -> Record:
    _, _, median_us, _, _, _, mib_s, _, messages_per_s = line.split(",")
    # Both are rounded to a fixed number of places: take the one that has more digits.
    rate = float(messages_per_s) if case.size < 1 << 16 else float(mib_s) * (1 << 20) / case.size
    return {"latency_us": float(median_us), "messages_per_s": rate, "gb_s": rate * case.size / 1e9}


def figures_of(line: Record) -> Record:
    return {"latency_us": line["latency_us_p50"], "messages_per_s": line["messages_per_s"],
            "gb_s": line["bandwidth_gb_s"]}
