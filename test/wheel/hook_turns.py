"""Checks that each UCX patches the CUDA driver only while its thread has the lock on the process.

usage: hook_turns.py PROCESSES UCXS TRACE...

Each TRACE is of one thread, from `strace -ff -y -e trace=mmap,mprotect,flock`.
"""

import re
import sys
from pathlib import Path

DRIVER = re.compile(r"mmap\(\w+, (\d+), PROT_READ\|PROT_EXEC, .*/libcuda\.so.* = (0x\w+)")
PATCH = re.compile(r"mprotect\((0x\w+), \d+, PROT_READ\|PROT_WRITE\|PROT_EXEC\)")
LOCK = re.compile(r"flock\(\d+</proc/\d+>, LOCK_(EX|UN).* = (0|-1 EAGAIN)")


def patches(trace, driver):
    count, held, refused = 0, False, False
    for line in trace.splitlines():
        if lock := LOCK.match(line):
            held = lock.groups() == ("EX", "0")
            refused |= lock[2] != "0"
        elif (patch := PATCH.match(line)) and any(int(patch[1], 16) in code for code in driver):
            assert held, f"without the lock: {line}"
            assert refused, "this thread never had to wait"
            count += 1
    return count


def main(processes, ucxs, *files):
    traces = [Path(file).read_text(encoding="utf-8") for file in files]
    driver = [range(int(start, 16), int(start, 16) + int(size)) for size, start in DRIVER.findall("".join(traces))]
    counts = [count for trace in traces if (count := patches(trace, driver))]
    # The UCX that comes second finds the code patched, and may leave it alone.
    assert len(counts) >= int(processes), f"patches of each thread: {counts}"
    assert sum(LOCK.search(trace) is not None for trace in traces) == int(ucxs), "a UCX did not ask for the lock"


main(*sys.argv[1:])
