"""The options that pick the grid's cells and sides."""

import argparse
import atexit
import ctypes
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from . import cells, grid
from .cases import KIB, MIB
from .cells import Cell, Side
from .jobs import MPS_CONTROL, Programs

OPTIONS = ("quick", "sides", "side", "stock_side", "works", "sizes", "memories", "ranks", "gpu", "load", "budget",
           "starts")


def settings(text: str) -> dict[str, str]:
    pairs = [word.partition("=") for word in text.split()]
    if not all(name and equals for name, equals, _ in pairs):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of NAME=VALUE, with spaces between")
    return {name: value for name, _, value in pairs}


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive number")
    return float(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 on")
    return int(text)


def named_settings(text: str) -> tuple[str, dict[str, str]]:
    name, equals, rest = text.partition("=")
    if not equals or not re.fullmatch(r"[\w.-]+", name):
        raise argparse.ArgumentTypeError(f"'{text}' is not a name, '=' and settings")
    return name, settings(rest)


def among(valid: Iterable[object]) -> Callable[[str], list[str]]:
    names = list(map(str, valid))

    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in names:
                raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(names)}")
        return text.split(",")

    return parse


def sizes(text: str) -> list[int]:
    found = []
    for word in text.split(","):
        match = re.fullmatch(r"(\d+)([KM]?)", word.upper())
        found.append(int(match[1]) * {"": 1, "K": KIB, "M": MIB}[match[2]] if match else 0)
        if not 0 < found[-1] <= 256 * MIB or found[-1] % 8:
            raise argparse.ArgumentTypeError(f"'{word}' is not a multiple of 8 up to 256M, such as 8, 64K or 16M")
    return found


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the grid").add_argument
    add("--quick", action="store_true", help=f"only {len(cells.QUICK)} cells, among them all that have targets")
    add("--sides", type=among(side.name for side in cells.usual_sides("", {})), metavar="LIST",
        help="(stock,tuned,loaded,run,limit)")
    add("--side", type=named_settings, action="append", default=[], metavar="'NAME=A=B C=D'",
        help="one more side: skua_run with these settings; may be repeated")
    add("--stock-side", type=named_settings, action="append", default=[], metavar="'NAME=A=B C=D'",
        help="one more tuning of stock UCX; may be repeated")
    for flag, valid in (("--works", [*cells.PROGRAMS, "start-up"]), ("--memories", list(cells.MEMORIES)),
                        ("--gpu", cells.GPU_MODES), ("--load", cells.LOADS)):
        add(flag, type=among(valid), metavar="LIST", help=f"({','.join(valid)})")
    add("--ranks", type=among([2, 4, 8, 16]), metavar="LIST", help="(2,8)")
    add("--sizes", type=sizes, metavar="LIST", help="(8,4K,64K,1M,16M,64M; for KV blocks 64K,2M)")
    add("--budget", type=positive, metavar="S", help="take fewer rounds so as to end in this time (220; quick 55)")
    add("--starts", type=count, metavar="N",
        help="start the ranks up to N times, for the cells that noise could put on either side of 0.95x (3)")
    add("--patience", type=positive, default=6, metavar="S", help="a sample that takes longer has hung (6)")
    add("--mpirun", metavar="PATH", help="Open MPI's (from PATH, or else the one that contrib/deps installs)")
    add("--ucc", type=Path, metavar="PREFIX", help="(the bundle's, or else the one that contrib/deps installs)")


def are_given(arguments: argparse.Namespace) -> bool:
    return any(getattr(arguments, name) for name in OPTIONS)


def gpu_runs_kernels() -> bool:
    """The simulated driver compiles no PTX."""
    with suppress(OSError):
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "skua_sim_control")
    return False


def find_ucc(installed: Path) -> Path | None:
    program = shutil.which("skua_grid_ucc")
    archive = Path(program).with_name("ucc.tar.xz") if program else None
    if archive and archive.exists():
        installed = Path(tempfile.mkdtemp(prefix="skua-ucc-"))
        atexit.register(shutil.rmtree, installed)
        shutil.unpack_archive(archive, installed)
    return installed if program and (installed / "lib" / "ucc").exists() else None


def chosen_cells(arguments: argparse.Namespace, works: list[str]) -> list[Cell]:
    found = set(cells.cells_of(arguments.gpu or cells.GPU_MODES, arguments.load or cells.LOADS,
                               list(map(int, arguments.ranks or cells.RANKS)),
                               arguments.memories or (list(cells.MEMORIES) if arguments.memory == "cuda" else ["host"]),
                               works, arguments.sizes))
    return sorted((cell for cell in found if cell.size <= arguments.max_size
                   and (cell in cells.QUICK or not arguments.quick)
                   and (cells.in_whole_grid(cell) or (arguments.works and arguments.memories))), key=Cell.order)


def plan(parser: argparse.ArgumentParser, arguments: argparse.Namespace, modules: str) -> tuple[grid.Plan, list[str]]:
    """Also gives a note for each thing that this machine cannot measure."""
    sides = [side for side in cells.usual_sides(modules, arguments.skua_env)
             if side.name in (arguments.sides or [side.name])]
    sides += [Side(name, "stock", environment) for name, environment in arguments.stock_side]
    sides += [Side(name, "skua", arguments.skua_env | environment, ("skua_run",))
              for name, environment in arguments.side]
    if len({side.name for side in sides}) < len(sides):
        parser.error("two sides have the same name")
    for program in ("skua_grid", "skua_run"):
        if not shutil.which(program):
            parser.error(f"{program} is not on PATH; in a build tree, run this under contrib/with-build")
    works = arguments.works or [*cells.PROGRAMS, "start-up"]
    chosen = chosen_cells(arguments, [work for work in works if work != "start-up"])
    if not chosen and works != ["start-up"]:
        parser.error("these options leave no cell")

    installed = Path(os.environ.get("SKUA_DEPS", "/nonexistent")) / "openmpi"
    mpirun = shutil.which(arguments.mpirun or shutil.which("mpirun") or f"{installed}/bin/mpirun")
    ucc = arguments.ucc or (find_ucc(installed) if any(cell.work == "allreduce" for cell in chosen) else None)
    if arguments.mpirun and not mpirun:
        parser.error(f"{arguments.mpirun} is no program")
    on_gpu = any(cell.memory != "host" for cell in chosen)
    kernels = on_gpu and gpu_runs_kernels()
    notes = []
    needs: list[tuple[object, Callable[[Cell], bool], str]] = [
        (mpirun and shutil.which("skua_grid_mpi"), lambda cell: cells.PROGRAMS[cell.work] == "mpi",
         "No MPI cell ran: they take Open MPI's `mpirun`, and `skua_grid_mpi`."),
        (ucc, lambda cell: cell.work == "allreduce", "No all-reduce ran: that takes UCC and `skua_grid_ucc`."),
        (kernels, lambda cell: cell.work == "allreduce" and cell.memory != "host",
         "No all-reduce ran on the GPU: this driver runs no kernels."),
        (shutil.which(MPS_CONTROL), lambda cell: cell.gpu == "mps",
         f"No cell ran under MPS: `{MPS_CONTROL}` is missing."),
        (kernels, lambda cell: cell.load == "busy", "No cell ran on a busy GPU: this driver runs no kernels."),
    ]
    for available, is_affected, note in needs:
        if not available and any(map(is_affected, chosen)):
            chosen = [cell for cell in chosen if not is_affected(cell)]
            notes.append(note)
    budget = min(arguments.budget or (55 if arguments.quick else 220), 0.9 * (arguments.time_limit or float("inf")))
    return grid.Plan(
        cells=chosen, sides=[side for side in sides if kernels or side.kind != "limit"], rounds=arguments.rounds,
        starts=arguments.starts or 3, seconds=arguments.seconds or 0.008, budget=budget,
        patience=arguments.patience + 10 * (arguments.seconds or 0),
        programs=Programs("cuda-kernels" if kernels else "cuda" if on_gpu else "none",
                          Path(mpirun) if mpirun else None, ucc),
        start_up_rounds=("start-up" in works) * (arguments.rounds if arguments.quick else 2 * arguments.rounds - 1),
    ), notes
