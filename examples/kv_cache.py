"""Moves a request's KV cache from a prefill process to a decode process, and checks every byte.

    skua_run python kv_cache.py                       # through NIXL
    skua_run mpiexec -n 2 python kv_cache.py --mpi    # through mpi4py

Nothing here knows of skua. UCX_SKUA_STATS=y shows the route that the bytes took.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any, Callable

import torch  # type: ignore[import]

# A paged cache: for each layer's keys and values, blocks of 16 tokens with 8 heads of 128 numbers.
PLANES, BLOCKS, BLOCK_BYTES = 2 * 8, 256, 16 * 8 * 128 * 2
REQUEST_BLOCKS = 128
REQUEST_BYTES = PLANES * REQUEST_BLOCKS * BLOCK_BYTES
ROUNDS = 10


def block_table(seed: int) -> list[int]:
    """Where one process keeps the request's blocks."""
    order = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(seed))
    return [int(block) for block in order[:REQUEST_BLOCKS]]


PREFILL_TABLE, DECODE_TABLE = block_table(1), block_table(2)


def finish_gpu_work(device: str) -> None:
    """UCX does not wait for PyTorch's streams."""
    if device != "cpu":
        torch.cuda.synchronize(device)


def make_cache(device: str, table: list[int]) -> Any:
    """A cache that holds the request in the blocks of `table`, and zeros elsewhere."""
    cache = torch.zeros(PLANES, BLOCKS, BLOCK_BYTES, dtype=torch.uint8, device=device)
    if table:
        shape = (PLANES, REQUEST_BLOCKS, BLOCK_BYTES)
        request = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(3))
        cache[:, table] = request.to(device)
    finish_gpu_work(device)
    return cache


def receive_and_check(cache: Any, device: str, receive: Callable[[], None]) -> None:
    expected = make_cache(device, DECODE_TABLE)
    seconds = []
    for _ in range(ROUNDS):
        cache.zero_()
        finish_gpu_work(device)
        start = time.perf_counter()
        receive()
        seconds.append(time.perf_counter() - start)
        if not torch.equal(cache, expected):
            raise RuntimeError("the cache arrived with wrong bytes")
    median = statistics.median(seconds)
    print(f"verified {ROUNDS} x {REQUEST_BYTES >> 20} MiB on {device}: "
          f"median {median * 1e3:.2f} ms, {REQUEST_BYTES / median / 1e9:.1f} GB/s", flush=True)


def through_nixl(role: str, device: str, peer: Connection) -> None:
    """Decode reads the blocks out of prefill's cache, as vLLM does."""
    from nixl._api import nixl_agent, nixl_agent_config  # type: ignore[import]

    cache = make_cache(device, PREFILL_TABLE if role == "prefill" else [])
    agent = nixl_agent(role, nixl_agent_config(backends=["UCX"]))
    registration = agent.register_memory(cache)
    table = PREFILL_TABLE if role == "prefill" else DECODE_TABLE
    blocks = agent.get_xfer_descs([cache[plane, block] for plane in range(PLANES) for block in table])

    if role == "prefill":
        peer.send((agent.get_agent_metadata(), agent.get_serialized_descs(blocks)))
        peer.recv()
    else:
        metadata, remote_blocks = peer.recv()
        prefill = agent.add_remote_agent(metadata)
        transfer = agent.initialize_xfer("READ", blocks, agent.deserialize_descs(remote_blocks), prefill)

        def read() -> None:
            state = agent.transfer(transfer)
            while state == "PROC":
                state = agent.check_xfer_state(transfer)
            if state != "DONE":
                raise RuntimeError(f"the transfer ended with {state}")

        receive_and_check(cache, device, read)
        agent.release_xfer_handle(transfer)
        agent.remove_remote_agent(prefill)
        peer.send("done")
    agent.deregister_memory(registration)


def through_mpi(device: str) -> None:
    """Prefill packs each plane's blocks into one message, and decode unpacks them."""
    from mpi4py import MPI  # type: ignore[import]

    world = MPI.COMM_WORLD
    if world.size != 2:
        sys.exit("start two ranks: mpiexec -n 2")
    if world.rank == 0:
        packed = make_cache(device, PREFILL_TABLE)[:, PREFILL_TABLE].contiguous()
        finish_gpu_work(device)
        for _ in range(ROUNDS):
            MPI.Request.Waitall([world.Isend(plane, dest=1) for plane in packed])
        return

    cache = make_cache(device, [])
    packed = torch.zeros(PLANES, REQUEST_BLOCKS, BLOCK_BYTES, dtype=torch.uint8, device=device)
    table = torch.tensor(DECODE_TABLE, device=device)

    def receive() -> None:
        MPI.Request.Waitall([world.Irecv(plane, source=0) for plane in packed])
        cache[:, table] = packed
        packed.zero_()
        finish_gpu_work(device)

    receive_and_check(cache, device, receive)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mpi", action="store_true", help="use mpi4py, and not NIXL")
    parser.add_argument("--device", default="cuda:0", help="PyTorch's name for it (default: cuda:0)")
    options = parser.parse_args()
    if options.mpi:
        through_mpi(options.device)
        return 0

    context = multiprocessing.get_context("spawn")
    own_end, prefill_end = context.Pipe()
    prefill = context.Process(target=through_nixl, args=("prefill", options.device, prefill_end), daemon=True)
    prefill.start()
    prefill_end.close()
    through_nixl("decode", options.device, own_end)
    prefill.join()
    return int(prefill.exitcode != 0)


if __name__ == "__main__":
    sys.exit(main())
