"""Passes GPU arrays round a ring of mpi4py ranks, checks every byte, and checks that skua carried them.

usage: skua_run mpiexec -n 2 python exchange.py [--any-transport] KIND...

KIND is cupy, cupy-async, torch, torch-expandable, or driver, which needs nothing but libcuda.
--any-transport is for jobs in which cuda_ipc may carry the arrays instead.
"""

import ctypes
import os
import sys
import traceback

import numpy
from mpi4py import MPI

# The largest spans several of PyTorch's 20 MiB segments.
SIZES = [1, 4099, 300_007, 45_000_001]
GUARD = 259
# Their places among skua's counters.
ROUTES = {"dmabuf": 0, "peermem": 1, "staged": 2, "host": 3, "ipc": 8, "relay": 9}


class Cupy:
    sizes = SIZES

    def __init__(self, stream_ordered=False):
        import cupy

        self.cupy = cupy
        self.pool = cupy.cuda.MemoryAsyncPool() if stream_ordered else cupy.cuda.MemoryPool()
        cupy.cuda.set_allocator(self.pool.malloc)

    def to_device(self, host):
        array = self.cupy.asarray(host)
        self.cupy.cuda.runtime.deviceSynchronize()
        return array

    def to_host(self, array):
        return array.get()

    def release(self):
        self.pool.free_all_blocks()


class Torch:
    sizes = SIZES

    def __init__(self, expandable=False):
        import torch

        self.torch = torch
        self.expandable = expandable
        torch.cuda.init()
        torch.cuda.memory._set_allocator_settings(f"expandable_segments:{expandable}")

    def to_device(self, host):
        tensor = self.torch.from_numpy(host).cuda()
        self.torch.cuda.synchronize()
        kinds = {segment["is_expandable"] for segment in self.torch.cuda.memory_snapshot()}
        assert kinds == {self.expandable}, f"PyTorch's segments have is_expandable in {kinds}"
        return tensor

    def to_host(self, tensor):
        return tensor.cpu().numpy()

    def release(self):
        self.torch.cuda.empty_cache()


class DriverArray:
    def __init__(self, address, length):
        self.address = address
        self.length = length
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (length,), "typestr": "|u1", "version": 3}

    def __getitem__(self, part):
        start, stop, _ = part.indices(self.length)
        return DriverArray(self.address + start, stop - start)


class Driver:
    sizes = SIZES[:-1]

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.allocations = []
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments):
        status = self.library[name](*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments))
        assert status == 0, f"{name} failed with {status}"

    def to_device(self, host):
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(address), host.size)
        self.allocations.append(address)
        self.call("cuMemcpyHtoD_v2", address, host.ctypes.data, host.size)
        self.call("cuCtxSynchronize")
        return DriverArray(address.value, host.size)

    def to_host(self, array):
        host = numpy.empty(array.length, numpy.uint8)
        self.call("cuMemcpyDtoH_v2", host.ctypes.data, array.address, host.size)
        return host

    def release(self):
        while self.allocations:
            self.call("cuMemFree_v2", self.allocations.pop())


KINDS = {
    "cupy": Cupy,
    "cupy-async": lambda: Cupy(stream_ordered=True),
    "torch": Torch,
    "torch-expandable": lambda: Torch(expandable=True),
    "driver": Driver,
}


def counters():
    values = (ctypes.c_uint64 * (max(ROUTES.values()) + 1))()
    ctypes.CDLL("libskuacore.so.0", os.RTLD_NOLOAD).skua_core_read_counters(values, ctypes.c_size_t(len(values)))
    return numpy.array([values[index] for index in ROUTES.values()])


def random_bytes(length, *seed):
    return numpy.frombuffer(bytearray(numpy.random.default_rng(seed).bytes(length)), numpy.uint8)


def transfer(world, kind, size, seed, move):
    """Calls move(source, target), which must fill the target from the rank that it returns."""
    length = size + 2 * GUARD
    expected = random_bytes(length, seed, size, world.size)
    source, target = kind.to_device(random_bytes(length, seed, size, world.rank)), kind.to_device(expected)
    sender = move(source[GUARD:-GUARD], target[GUARD:-GUARD])
    expected[GUARD:-GUARD] = random_bytes(length, seed, size, sender)[GUARD:-GUARD]
    wrong = numpy.flatnonzero(kind.to_host(target) != expected)
    assert wrong.size == 0, f"{move.__name__} of {size} bytes: {wrong.size} are wrong, from {wrong[0] - GUARD} on"


def exchange(world, name, must_be_skua):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size

    def send(source, target):
        world.Sendrecv([source, MPI.BYTE], after, recvbuf=[target, MPI.BYTE], source=before)
        return before

    def put(source, target):
        window = MPI.Win.Create(target, comm=world)
        window.Fence()
        window.Put([source, MPI.BYTE], after)
        window.Fence()
        window.Free()
        return before

    kind = KINDS[name]()
    start = counters()
    # Each release lets the next arrays come back at the same addresses.
    moves = (send, send, put)
    for seed, move in enumerate(moves):
        for size in kind.sizes:
            transfer(world, kind, size, seed, move)
        kind.release()

    carried = dict(zip(ROUTES, map(int, world.allreduce(counters() - start))))
    # UCP packs small messages into host memory.
    payload = len(moves) * world.size * sum(size for size in kind.sizes if size > 100_000)
    if world.rank == 0:
        print(f"{name} verified:", *(f"{route}={count}" for route, count in carried.items()),
              f"(the large arrays hold {payload})", flush=True)
    on_gpu_routes = sum(carried.values()) - carried["host"]
    # Every rank has the same sum, so they can end in order, without an abort.
    if must_be_skua and on_gpu_routes < payload:
        sys.exit(f"skua carried {on_gpu_routes} bytes of {payload}")


def main():
    names = [argument for argument in sys.argv[1:] if argument != "--any-transport"]
    if not names or not set(names) <= set(KINDS) or MPI.COMM_WORLD.size < 2:
        sys.exit(__doc__)
    try:
        for name in names:
            exchange(MPI.COMM_WORLD, name, "--any-transport" not in sys.argv)
    except Exception:
        traceback.print_exc()
        MPI.COMM_WORLD.Abort(1)


if __name__ == "__main__":
    main()
