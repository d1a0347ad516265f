"""Runs the grid's loop on made-up speeds, and counts the samples that each cell gets."""

import io
from collections import Counter
from itertools import cycle
from unittest import mock

from comparison import grid
from comparison.cells import Cell, Side

STOCK, OURS = Side("stock", "stock"), Side("run", "skua")
# skua's speeds by size, where stock's is 1.
WINS, LOSES, ON_THE_LINE, NOISY = 8, 16, 24, 32
SPEEDS = {WINS: [1.2, 1.21, 1.19], LOSES: [0.8, 0.81, 0.79], ON_THE_LINE: [0.96, 0.95, 0.94], NOISY: [1.2, 1.9, 0.7]}


def samples_with(starts):
    taken = Counter()
    speeds = {size: cycle(values) for size, values in SPEEDS.items()}

    def sample(_, side, cell):
        taken[cell.size] += side == OURS
        return next(speeds[cell.size]) if side == OURS else 1.0

    plan = grid.Plan(cells=[Cell("-", "idle", 2, "host", "latency", size) for size in SPEEDS], sides=[STOCK, OURS],
                     rounds=3, starts=starts, seconds=1, budget=1e6, patience=1, programs=None, start_up_rounds=0)
    with mock.patch.object(grid.Group, "start"), mock.patch.object(grid.Group, "sample", sample):
        grid.run(plan, mock.Mock(log=io.StringIO()), mock.Mock())
    print(starts, "starts:", dict(taken))
    return taken


assert samples_with(1) == {WINS: 3, LOSES: 3, ON_THE_LINE: 3, NOISY: 3}
assert samples_with(3) == {WINS: 3, LOSES: 3, ON_THE_LINE: 9, NOISY: 9}
