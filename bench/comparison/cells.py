"""The grid: its cells, its sides and its targets."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import product
from typing import Any

from .cases import KIB, MIB, size_text

PARITY = 0.95  # of the best stock, in every cell
MEAN_TARGET = 3

# The grid's names for the kinds of bench/memory.
MEMORIES = {"host": "host", "cuda": "cuda", "async": "cuda-pool", "managed": "cuda-managed",
            "vmm": "cuda-vmm-single", "vmm-fd": "cuda-vmm-fd"}
PROGRAMS = {"latency": "mpi", "bandwidth": "mpi", "halo": "mpi", "kv-read": "kv", "kv-write": "kv",
            "allreduce": "ucc"}
GPU_MODES = ["mps", "sliced"]
LOADS = ["idle", "busy"]
RANKS = [2, 8]
MPI_SIZES = [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB]
SIZES = {"mpi": MPI_SIZES, "kv": [64 * KIB, 2 * MIB], "ucc": [8, 64 * KIB, MIB, 16 * MIB, 64 * MIB]}


@dataclass(frozen=True)
class Cell:
    gpu: str  # of GPU_MODES, or "-" for host memory
    load: str
    ranks: int
    memory: str
    work: str
    size: int

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Cell":
        return cls(*(record[each.name] for each in fields(cls)))

    @property
    def count(self) -> int:
        """Messages in one step."""
        if self.work == "bandwidth":
            return max(4, min(64, 256 * MIB // self.size))
        if PROGRAMS[self.work] == "kv":
            return max(1, min(1024, 128 * MIB // self.size))
        return 6 if self.work == "halo" else 1

    @property
    def buffer_bytes(self) -> int:
        if PROGRAMS[self.work] == "kv":
            return 2 * self.size << (self.count - 1).bit_length()
        return self.count * (self.size + 8 * KIB)

    @property
    def metric(self) -> str:
        return "gb_s" if self.work == "bandwidth" or PROGRAMS[self.work] == "kv" else "latency_us"

    @property
    def setting(self) -> str:
        return f"{self.ranks} ranks" + f", {self.gpu}, {self.load}" * (self.memory != "host")

    @property
    def name(self) -> str:
        blocks = f"{self.count}x" * (PROGRAMS[self.work] == "kv")
        return f"{self.memory} {self.work} {blocks}{size_text(self.size)}"

    def __str__(self) -> str:
        return f"{self.name}, {self.setting}"

    def order(self) -> tuple[int, ...]:
        """The headline first, and together what shares processes and buffers."""
        return (self.gpu == "sliced", self.ranks, list(MEMORIES).index(self.memory), LOADS.index(self.load),
                list(PROGRAMS).index(self.work), self.size)


def cells_of(gpus: list[str], loads: list[str], ranks: list[int], memories: list[str], works: list[str],
             sizes: list[int] | None) -> Iterator[Cell]:
    """Every combination that has a meaning. Without `sizes`, each work has its own."""
    for gpu, load, count, memory, work in product(gpus, loads, ranks, memories, works):
        if (PROGRAMS[work] != "mpi" and count != 2) or (memory == "host" and load == "busy"):
            continue
        usual = SIZES[PROGRAMS[work]] if count == 2 else MPI_SIZES[:-1]
        for size in sizes or usual:
            yield Cell("-" if memory == "host" else gpu, load, count, memory, work, size)


def in_whole_grid(cell: Cell) -> bool:
    """With many ranks, pairs add little to the halo."""
    if cell.work == "allreduce":
        return cell.memory in ("host", "cuda", "vmm")
    return cell.ranks == 2 or cell.work == "halo" or cell.memory in ("host", "cuda")


@dataclass(frozen=True)
class Target:
    gain: float  # against the best stock
    gb_s: float = 0

    def __str__(self) -> str:
        return " and ".join([f"{self.gain:g}x"] * (self.gain > PARITY or not self.gb_s)
                            + [f"{self.gb_s:g} GB/s"] * bool(self.gb_s))


def _targets() -> Iterator[tuple[Cell, Target]]:
    rows: tuple[tuple[int, str, str, dict[int, float]], ...] = (
        (2, "host", "latency", {8: PARITY, MIB: PARITY}),
        (2, "host", "halo", {64 * KIB: PARITY}),
        (2, "cuda", "latency", {8: 1.3, 4 * KIB: 1.3, 64 * KIB: 1.1, MIB: 1.1, 16 * MIB: 1}),
        (2, "cuda", "bandwidth", {64 * KIB: 6, MIB: 3, 16 * MIB: 1}),
        (2, "cuda", "halo", {64 * KIB: 3}),
        (2, "async", "bandwidth", {16 * MIB: 2.5}),
        (2, "managed", "bandwidth", {16 * MIB: 1.5}),
        (2, "vmm", "bandwidth", {16 * MIB: 1.5}),
        (2, "vmm-fd", "bandwidth", {16 * MIB: 3}),
        (2, "cuda", "allreduce", dict.fromkeys(SIZES["ucc"], 1)),
        (2, "vmm", "allreduce", {16 * MIB: 1.3, 64 * MIB: 1.3}),
        (8, "cuda", "halo", {64 * KIB: 2, MIB: 2, 16 * MIB: 1}),
        (8, "async", "halo", {16 * MIB: 1.2}),
    )
    for ranks, memory, work, gains in rows:
        for size, gain in gains.items():
            yield Cell("-" if memory == "host" else "mps", "idle", ranks, memory, work, size), Target(gain)
    yield Cell("sliced", "idle", 2, "cuda", "latency", 64 * KIB), Target(5)
    for memory, target in (("cuda", Target(15, 100)), ("vmm-fd", Target(PARITY, 100)), ("vmm", Target(PARITY, 50)),
                           ("async", Target(PARITY, 50))):
        for work in ("kv-read", "kv-write"):
            yield Cell("mps", "idle", 2, memory, work, 64 * KIB), target


TARGETS = dict(_targets())
QUICK = {
    *TARGETS,
    *cells_of(["mps"], ["idle"], [2], ["cuda"], ["bandwidth", "halo"], [8, 4 * KIB, MIB, 16 * MIB]),
    *cells_of(["mps"], ["idle"], [2], ["cuda"], ["kv-read", "kv-write"], None),
    *cells_of(["mps"], ["idle"], [2], ["async", "managed", "vmm-fd"], ["latency", "halo"], [64 * KIB, 16 * MIB]),
    *cells_of(["mps"], ["idle"], [8], ["host", "cuda"], ["halo"], [8, 64 * KIB]),
    *cells_of(["mps"], ["busy"], [2], ["cuda"], ["latency", "halo"], [8, 64 * KIB, 16 * MIB]),
    *cells_of(["mps"], ["busy"], [2], ["cuda"], ["bandwidth", "kv-write"], [64 * KIB]),
    *cells_of(["sliced"], ["idle"], [2], ["cuda"], ["latency", "bandwidth", "halo"], [8, 64 * KIB, 16 * MIB]),
}


@dataclass(frozen=True)
class Side:
    name: str
    kind: str  # "stock", "skua" or "limit"
    environment: dict[str, str] = field(default_factory=dict, hash=False)
    launcher: tuple[str, ...] = ()

    def measures(self, cell: Cell) -> bool:
        return self.kind != "limit" or (cell.memory == "cuda" and PROGRAMS[cell.work] in ("mpi", "kv"))


TUNING = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_RMA_PPLN_ENABLE": "y", "OMPI_MCA_pml_ucx_multi_send_nb": "1"}


def usual_sides(modules: str, extra: dict[str, str]) -> list[Side]:
    return [Side("stock", "stock"), Side("tuned", "stock", TUNING),
            Side("loaded", "skua", {"UCX_MODULE_DIR": modules, **extra}), Side("run", "skua", extra, ("skua_run",)),
            Side("limit", "limit")]
