"""Builds the parts of /proc, /sys and /boot that decide a route, and runs skua_info on them."""

import gzip
import ipaddress
import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

GPU, NIC = "0000:03:00.0", "0000:41:00.0"
GPU_PATH, NIC_PATH = f"pci0000:00/0000:00:01.1/{GPU}", f"pci0000:00/0000:00:03.1/{NIC}"
SWITCH = "pci0000:00/0000:00:01.1/0000:01:00.0"
DOWNSTREAM = (f"{SWITCH}/0000:02:00.0", f"{SWITCH}/0000:02:01.0")
GIDS = {0: ("fe80::1", 1), 1: ("fe80::1", 2), 2: ("::ffff:192.0.2.7", 1), 3: ("::ffff:192.0.2.7", 2)}
OPEN_MODULE = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release Build  (root@buildbox)"
CLOSED_MODULE = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.161.08  Tue Mar  5 22:42:15 UTC 2024"
SERIAL = bytes.fromhex("5e71a15e71a1c0de")


def config(version="6.16.3", p2pdma=True, move_notify=True):
    """A kernel config. None leaves an option unmentioned."""
    options = {"64BIT": True, "PCI": True, "PCI_P2PDMA": p2pdma, "DMA_SHARED_BUFFER": True,
               "DMABUF_MOVE_NOTIFY": move_notify, "INFINIBAND": True}
    lines = ["#", "# Automatically generated file; DO NOT EDIT.", f"# Linux/x86 {version} Kernel Configuration", "#"]
    lines += [f"CONFIG_{name}=y" if on else f"# CONFIG_{name} is not set"
              for name, on in options.items() if on is not None]
    return "\n".join(lines) + "\n"


class Tree:
    """An AMD Zen machine, empty until told otherwise."""

    def __init__(self, root):
        self.root = root
        self.cpu("AuthenticAMD", 25)

    def place(self, path):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink() or file.is_file():
            file.unlink()
        return file

    def write(self, path, data):
        data = data.encode() if isinstance(data, str) else data
        self.place(path).write_bytes(data)

    def write_gzip(self, path, text):
        self.write(path, gzip.compress(text.encode(), mtime=0))

    def link(self, path, folder):
        file = self.place(path)
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        file.symlink_to(os.path.relpath(self.root / folder, file.parent))

    def cpu(self, vendor, family):
        self.write("proc/cpuinfo", f"processor\t: 0\nvendor_id\t: {vendor}\ncpu family\t: {family}\n")

    def kernel(self, release, **options):
        """With options, also a config in /boot."""
        self.write("proc/sys/kernel/osrelease", release + "\n")
        if options:
            self.write(f"boot/config-{release}", config(**options))
        return release

    def symbols(self, *names):
        names = ("_stext", "dma_pci_p2pdma_supported", "dma_buf_export", *names)
        self.write("proc/kallsyms", "".join(f"{0:016x} T {name}\n" for name in names))

    def memlock(self, limit, capabilities=0):
        self.write("proc/self/limits", f"Limit  Soft Limit  Hard Limit  Units\nMax locked memory  {limit}  {limit}  bytes\n")
        self.write("proc/self/status", f"Name:\tskua_info\nVmPin:\t0 kB\nCapEff:\t{capabilities:016x}\nSeccomp:\t0\n")

    def pci(self, path, vendor, device, kind, driver=None, numa=0):
        above = path.rpartition("/")[0]
        if "/" in above and not (self.root / "sys/devices" / above / "vendor").exists():
            self.pci(above, 0x1022, 0x14AB, 0x060400, "pcieport", numa)
        folder = f"sys/devices/{path}"
        for name, value in {"vendor": f"{vendor:#06x}", "device": f"{device:#06x}", "class": f"{kind:#08x}",
                            "numa_node": numa}.items():
            self.write(f"{folder}/{name}", f"{value}\n")
        if driver:
            self.link(f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")
        self.link(f"sys/bus/pci/devices/{path.rpartition('/')[2]}", folder)
        return folder

    def intel(self, *bridges):
        """Each bridge is (bus, device id)."""
        self.cpu("GenuineIntel", 6)
        for bus, device in bridges:
            self.pci(f"pci0000:{bus}/0000:{bus}:00.0", 0x8086, device, 0x060000)

    def acs(self, bridge, control):
        """A configuration space with a serial number, followed by ACS."""
        space = bytearray(4096)
        space[0x100:0x10C] = (0x0003 | 0x140 << 20).to_bytes(4, "little") + SERIAL
        space[0x140:0x148] = (0x000D).to_bytes(4, "little") + b"\x5f\x00" + control.to_bytes(2, "little")
        self.write(f"sys/devices/{bridge}/config", bytes(space))

    def iommu(self, path, mode):
        self.link(f"sys/devices/{path}/iommu_group", "sys/kernel/iommu_groups/7")
        self.write("sys/kernel/iommu_groups/7/type", mode + "\n")

    def bar(self, folder, size):
        self.write(f"{folder}/resource", f"{1 << 40:#018x} {(1 << 40) + size - 1:#018x} 0x000000000014220c\n")

    def amd_gpu(self, dkms=None, path=GPU_PATH, bar=64 << 30, kind=0x030000):
        folder = self.pci(path, 0x1002, 0x7448, kind, "amdgpu")
        self.bar(folder, bar)
        self.write(f"{folder}/mem_info_vram_total", f"{48 << 30}\n")
        self.write(f"{folder}/mem_info_vis_vram_total", f"{min(bar, 48 << 30)}\n")
        self.write("dev/kfd", "")
        if dkms:
            self.write("sys/module/amdgpu/version", dkms + "\n")

    def nvidia_gpu(self, banner=OPEN_MODULE, path=GPU_PATH, bar=128 << 30, driver="nvidia", numa=0):
        self.bar(self.pci(path, 0x10DE, 0x2335, 0x030200, driver, numa), bar)
        self.write("proc/driver/nvidia/version", banner + "\nGCC version:  gcc version 12.3.0\n")

    def nic(self, name, gids=GIDS, path=NIC_PATH, driver=None, state="4: ACTIVE", layer="Ethernet", numa=0, port=1):
        """`gids` maps a table index to (address, RoCE version)."""
        driver = driver or ("mlx5_core" if name.startswith("mlx5") else "bnxt_en")
        pci = self.pci(path, 0x15B3, 0x1021, 0x020000, driver, numa)
        self.link(f"sys/class/infiniband/{name}", f"{pci}/infiniband/{name}")
        self.link(f"{pci}/infiniband/{name}/device", pci)
        folder = f"{pci}/infiniband/{name}/ports/{port}"
        for file, value in {"state": state, "link_layer": layer, "rate": "200 Gb/sec (4X HDR)"}.items():
            self.write(f"{folder}/{file}", value + "\n")
        for index in range(12):
            address, version = gids.get(index, ("::", None))
            self.write(f"{folder}/gids/{index}", ipaddress.IPv6Address(address).packed.hex(":", 2) + "\n")
            if version:
                self.write(f"{folder}/gid_attrs/types/{index}", "RoCE v2\n" if version == 2 else "IB/RoCE v1\n")
        return folder

    def good_amd(self):
        """A host whose route is dma-buf, with no doubt left."""
        self.kernel("6.16.3", p2pdma=True)
        self.amd_gpu()
        return self.nic("mlx5_0")

    def answers(self, **answers):
        self.write("skua-snapshot.json", json.dumps({"format": 1, "answers": answers}))


def skua_info(*arguments, program="skua_info", **environment):
    """A variable that is None is unset."""
    environment = {name: value for name, value in (os.environ | environment).items() if value is not None}
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, timeout=120, env=environment)


def report_of(*arguments, **environment):
    done = skua_info("--json", *arguments, **environment)
    assert done.returncode == 0, f"exit status {done.returncode}: {done.stderr}"
    return json.loads(done.stdout)


def codes(reasons):
    return [reason["code"] for reason in reasons]


def gpu_routes(report, pair=0):
    """Each kind of memory with its route and reasons, and * where that is verified."""
    return {kind: " ".join([way["route"] + "*" * (way["confidence"] == "verified"), *codes(way["reasons"])])
            for kind, way in report["gpu_pairs"][pair]["memory"].items()}


def verdicts(report):
    """A report without its list of skipped files."""
    return {key: value for key, value in report.items() if key != "skipped"}


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.host = self.new_host()

    def folder(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return Path(folder.name)

    def new_host(self):
        return Tree(self.folder())

    def judge(self, host=None, **environment):
        """The report on a host. Its capture must give the same one, in an environment without the settings."""
        root, saved = (host or self.host).root, self.folder()
        report = report_of("--root", root, "--capture", saved, **environment)
        self.assertEqual(verdicts(report_of("--root", saved)), verdicts(report))
        return report

    def expect_kernel(self, p2pdma, move_notify, source=None, host=None, **environment):
        report = self.judge(host, **environment)
        kernel = report["kernel"]
        self.assertEqual((kernel["p2pdma"]["state"], kernel["move_notify"]["state"]), (p2pdma, move_notify))
        if source:
            self.assertEqual(kernel["p2pdma"]["source"], source)
        return report

    def expect_route(self, route, *reasons, host=None, **environment):
        """Checks the first pair, and returns it."""
        pair = self.judge(host, **environment)["pairs"][0]
        self.assertEqual((pair["route"], codes(pair["reasons"])), (route, list(reasons)))
        return pair
