"""Uses windows on host memory in ways that work without skua.

usage: mpiexec -n RANKS python windows.py CASE NEW_FILE
"""

import pathlib
import sys
import time

import numpy
from mpi4py import MPI
from mpi4py.util.sync import Mutex

WORLD = MPI.COMM_WORLD
PATIENCE = 20


def number(value):
    return numpy.array([value], numpy.int64)


def passive(window, done):
    """Rank 1 stays out of MPI until rank 0 has finished with its window."""
    fetched, before = number(0), number(0)

    def operate(value):
        window.Put(number(value), 1)
        window.Flush(1)
        window.Fetch_and_op(number(1), before, 1)
        window.Flush(1)
        window.Get(fetched, 1)
        window.Flush(1)
        assert (before[0], fetched[0]) == (value, value + 1), (before, fetched)

    window.Lock_all()
    if WORLD.rank == 0:
        operate(10)  # an MPI may need the target to connect
    WORLD.Barrier()
    if WORLD.rank == 0:
        time.sleep(0.2)
        operate(20)
        done.touch()
    deadline = time.monotonic() + PATIENCE
    while not done.exists():
        assert time.monotonic() < deadline, "the operations wait for their target"
        time.sleep(0.01)
    window.Unlock_all()
    window.Free()


def two_windows(_):
    windows = [MPI.Win.Allocate(8, 8, comm=WORLD) for _ in range(2)]
    for value, window in enumerate(windows, 5):
        window.Lock(WORLD.rank, MPI.LOCK_SHARED)
        window.Accumulate(number(value), WORLD.rank, op=MPI.REPLACE)
        window.Unlock(WORLD.rank)
    for value, window in enumerate(windows, 5):
        before = number(0)
        window.Lock_all()
        window.Fetch_and_op(number(1), before, WORLD.rank)
        window.Unlock_all()
        assert before[0] == value, before
    for window in windows:
        window.Free()


def mutex(held):
    lock = Mutex(comm=WORLD)
    for _ in range(5):
        WORLD.Barrier()
        with lock:
            held.touch(exist_ok=False)
            time.sleep(0.02)
            held.unlink()
    lock.free()


CASES = {
    "passive-allocated": lambda done: passive(MPI.Win.Allocate(8, 8, comm=WORLD), done),
    "passive-created": lambda done: passive(MPI.Win.Create(number(0), 8, comm=WORLD), done),
    "two-windows": two_windows,
    "mutex": mutex,
}

if __name__ == "__main__":
    try:
        CASES[sys.argv[1]](pathlib.Path(sys.argv[2]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        WORLD.Abort(1)
