"""The grid's processes. A job sleeps between samples, so that the sides can alternate within each cell."""

import os
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from .cells import Side
from .tools import Failed, inherited_environment

START_LIMIT_S = 60
END_LIMIT_S = 3
MPS_CONTROL = "nvidia-cuda-mps-control"

# Open MPI takes UCX by itself only beside an RDMA NIC.
OPEN_MPI = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any",
            "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
UCC = {"UCC_TLS": "ucp", "UCC_CLS": "basic"}


@dataclass(frozen=True)
class Programs:
    gpu: str  # as the programs take it
    mpirun: Path | None
    ucc: Path | None  # its prefix

    def commands(self, program: str, folder: Path, ranks: int) -> tuple[list[list[str]], dict[str, str]]:
        def with_libraries(prefix: Path) -> dict[str, str]:
            return {"LD_LIBRARY_PATH": ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), f"{prefix}/lib"]))}

        if program == "mpi" and self.mpirun:
            return [[str(self.mpirun), "--oversubscribe", "--bind-to", "none", "-n", str(ranks), "skua_grid_mpi",
                     str(folder), self.gpu]], OPEN_MPI | with_libraries(self.mpirun.parent.parent)
        places = [[str(folder), self.gpu, str(rank), str(ranks)] for rank in range(ranks)]
        if program == "ucc" and self.ucc:
            return [["skua_grid_ucc", *place] for place in places], UCC | with_libraries(self.ucc)
        return [["skua_grid", program, *place] for place in places], {}


@contextmanager
def gpu_mode(mode: str, log: TextIO) -> Iterator[dict[str, str]]:
    """Gives the clients' settings. With no daemon in its pipe folder, a client is time-sliced."""
    with tempfile.TemporaryDirectory(prefix="skua-mps-", ignore_cleanup_errors=True) as folder:
        settings = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}

        def control(*arguments: str, command: bytes = b"") -> bool:
            with suppress(subprocess.TimeoutExpired):
                return subprocess.run([MPS_CONTROL, *arguments], env=inherited_environment() | settings,
                                      input=command, stdout=log, stderr=log, timeout=10).returncode == 0
            return False

        if mode == "mps" and not (shutil.which(MPS_CONTROL) and control("-d")):
            raise Failed(f"{MPS_CONTROL} is missing or did not start")
        try:
            yield settings
        finally:
            if mode == "mps":
                control(command=b"quit -t 3\n")


def mps_has_served(settings: dict[str, str]) -> bool:
    """A client that cannot reach the daemon is time-sliced, and says nothing."""
    return (Path(settings["CUDA_MPS_LOG_DIRECTORY"]) / "server.log").exists()


class Job:
    """The ranks of one program on one side. They start in the background."""

    def __init__(self, side: Side, program: str, ranks: int, programs: Programs, environment: dict[str, str],
                 log: TextIO) -> None:
        self._side, self._ranks, self._log = side, ranks, log
        self._folder = Path(tempfile.mkdtemp(prefix="skua-"))
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(str(self._folder / "socket"))
        self._listener.listen(ranks)
        self._channels: list[socket.socket] = []
        self._processes: list[int] = []  # the ranks, which mpirun puts in groups of their own
        self.versions = ""
        commands, needed = programs.commands(program, self._folder, ranks)
        environment = needed | environment | side.environment | {"TMPDIR": str(self._folder)}
        self._title = " ".join([*(f"{name}={value}" for name, value in environment.items()), *side.launcher,
                                *commands[0]])
        with (self._folder / "output").open("w") as output:
            self._children = [subprocess.Popen([*side.launcher, *command], env=inherited_environment() | environment,
                                               stdin=subprocess.DEVNULL, stdout=output, stderr=output,
                                               start_new_session=True) for command in commands]

    def wait_until_ready(self) -> None:
        if self.versions:
            return
        give_up = time.monotonic() + START_LIMIT_S
        self._listener.settimeout(0.05)
        while len(self._channels) < self._ranks:
            if time.monotonic() > give_up or any(child.poll() is not None for child in self._children):
                raise self._failure("did not start")
            with suppress(TimeoutError):
                channel = self._listener.accept()[0]
                self._channels.append(channel)
                process = struct.unpack("3i", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
                self._processes.append(process)
        kind, ucx, *more = self._answers(START_LIMIT_S)[0]
        if (kind == "skua") != (self._side.kind == "skua"):
            raise Failed("skua is loaded on a stock side" if kind == "skua" else "UCX did not load skua")
        self.versions = f"UCX {ucx}" + f", {' '.join(more)}" * bool(more)

    def ask(self, request: str, patience: float) -> list[list[str]]:
        self.wait_until_ready()
        for channel in self._channels:
            with suppress(OSError):  # its answer will be missing
                channel.send(request.encode())
        return self._answers(patience)

    def _answers(self, patience: float) -> list[list[str]]:
        answers: dict[socket.socket, list[str]] = {}
        give_up = time.monotonic() + patience
        while waiting := [channel for channel in self._channels if channel not in answers]:
            ready = select.select(waiting, [], [], max(0, give_up - time.monotonic()))[0]
            if not ready:
                raise self._failure(f"gave no answer in {patience:g} s")
            line = ""
            with suppress(OSError):
                line = ready[0].recv(4096).decode(errors="replace")
            if not line.startswith("ok "):
                raise Failed(line) if line else self._failure("lost a rank")
            answers[ready[0]] = line.split()[1:]
        return list(answers.values())

    def _output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")

    def _failure(self, what: str) -> Failed:
        time.sleep(0.2)  # for mpirun to pass on the last words
        cause = re.search(r"(?:ERROR|FATAL|error while|Caught|Assertion|^skua_\w+:) .*", self._output(), re.MULTILINE)
        return Failed(f"the job {what}" + (f": {cause[0][:200]}" if cause else ""))

    def ask_to_end(self) -> None:
        for channel in self._channels:
            with suppress(OSError):
                channel.shutdown(socket.SHUT_WR)

    def end(self, give_up: float) -> None:
        """Kills what still runs at that time."""
        self.ask_to_end()
        while time.monotonic() < give_up and any(child.poll() is None for child in self._children):
            time.sleep(0.005)
        for channel, process in zip(self._channels, self._processes):
            watch = select.poll()
            watch.register(channel, select.POLLHUP)
            with suppress(ProcessLookupError):
                if not watch.poll(0):  # the rank still holds its end, so the id is still its own
                    os.kill(process, signal.SIGKILL)
            channel.close()
        self._listener.close()
        for child in self._children:
            child.terminate()  # mpirun then removes its shared files
        for child in self._children:
            try:
                child.wait(END_LIMIT_S)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
        print("$", self._title, file=self._log)
        print(self._output()[:200_000], end="", file=self._log, flush=True)
        shutil.rmtree(self._folder, ignore_errors=True)
