"""Two processes open each agent as Python opens an extension, and move a cache between their twins.

usage: exchange.py MEMORY AGENT[:global|:deep]...

Each agent brings a UCX of its own, and all run at once. No other UCX may come into the process.
With $EXCHANGE_IN_TURN, each UCX starts before the next is opened.
"""

import ctypes
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

MODES = {"": os.RTLD_LOCAL, "global": os.RTLD_GLOBAL, "deep": os.RTLD_DEEPBIND}
WHEEL_MODULE = r"/\S*\.libs/ucx/libuct_\S*"


def mapped(pattern):
    with open("/proc/self/maps", encoding="utf-8") as maps:
        return set(re.findall(pattern, maps.read()))


def run_side(memory, agents, sockets):
    calls = []
    for agent in agents:
        path, _, mode = agent.partition(":")
        library = ctypes.CDLL(path, os.RTLD_NOW | MODES[mode])
        if "EXCHANGE_IN_TURN" in os.environ:
            assert library.agent_start(memory.encode()) == 0, "an agent did not start"
        calls.append(library.agent_exchange)
    modules = mapped(WHEEL_MODULE)
    with ThreadPoolExecutor() as threads:
        moved = list(threads.map(lambda call, fd: call(fd, memory.encode(), os.getpid() + 1000 * fd), calls, sockets))
    # Such a module joins the global UCX's list of components, which uct_query_components() counts and then
    # copies without a lock. That overruns the heap only now and then, so refuse every job in which it could.
    late = mapped(WHEEL_MODULE) - modules
    assert not (late and any(agent.endswith(":global") for agent in agents)), f"loaded beside a global UCX: {late}"
    libucs = mapped(r"/\S*/libucs[-.]\S*")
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
