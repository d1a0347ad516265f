"""Two processes open each agent as Python opens an extension, and move a cache between their twins.

usage: exchange.py MEMORY AGENT[:global|:deep]...

Each agent brings a UCX of its own, and all run at once. No other UCX may come into the process.
"""

import ctypes
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

MODES = {"": os.RTLD_LOCAL, "global": os.RTLD_GLOBAL, "deep": os.RTLD_DEEPBIND}


def run_side(memory, agents, sockets):
    calls = []
    for agent in agents:
        path, _, mode = agent.partition(":")
        calls.append(ctypes.CDLL(path, os.RTLD_NOW | MODES[mode]).agent_exchange)
    with ThreadPoolExecutor() as threads:
        moved = list(threads.map(lambda call, fd: call(fd, memory.encode(), os.getpid() + 1000 * fd), calls, sockets))
    with open("/proc/self/maps", encoding="utf-8") as maps:
        libucs = set(re.findall(r"/\S*/libucs[-.]\S*", maps.read()))
    assert len(libucs) == len(agents), f"the process has these: {libucs}"
    assert all(count > 0 for count in moved), "an agent failed"
    os.write(1, f"verified {' '.join(map(str, moved))}\n".encode())  # at once, since both sides write


def main(memory, *agents):
    if inherited := os.environ.get("EXCHANGE_SOCKETS"):
        return run_side(memory, agents, [int(fd) for fd in inherited.split()])
    pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in agents]
    sides = []
    for ends in zip(*pairs):
        fds = [end.fileno() for end in ends]
        environment = {**os.environ, "EXCHANGE_SOCKETS": " ".join(map(str, fds))}
        sides.append(subprocess.Popen([sys.executable, *sys.argv], pass_fds=fds, env=environment))
        for end in ends:
            end.close()
    return any([side.wait() for side in sides])


sys.exit(main(*sys.argv[1:]))
