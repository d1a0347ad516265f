"""What is measured, under which settings, and against which targets."""

from dataclasses import dataclass, field

KIB = 1 << 10
MIB = 1 << 20


def size_text(size: int) -> str:
    for unit, letter in ((MIB, "M"), (KIB, "K")):
        if size % unit == 0:
            return f"{size // unit}{letter}"
    return str(size)


@dataclass(frozen=True)
class Case:
    test: str
    size: int
    memory: str = "gpu"  # as after -m, with "gpu" for the vendor's type
    window: int = 0

    def memory_on(self, gpu: str) -> str:
        return self.memory.replace("gpu", gpu)

    def command(self, gpu: str = "gpu") -> str:
        return f"{self.test} -m {self.memory_on(gpu)} -s {size_text(self.size)}"

    @property
    def hops(self) -> int:
        return 2 if self.test.endswith("_lat") else 1

    @property
    def metric(self) -> str:
        if self.hops == 2:
            return "latency_us"
        return "messages_per_s" if self.size < KIB else "gb_s"

    def guess_seconds(self) -> float:
        """Of one iteration on stock UCX, to size the first sample."""
        if self.memory == "host":
            return self.hops * (0.5e-6 + self.size / 10e9)
        if self.test in ("ucp_put_bw", "ucp_get"):
            return 10e-6 + self.size / 1e9
        stalls = self.hops == 2 and self.memory == "gpu" and self.size <= 16 * KIB
        return self.hops * ((160e-6 if stalls else 10e-6) + self.size / 15e9)


@dataclass(frozen=True)
class Row:
    name: str
    case: Case
    limit: str  # a key of skua_limits' output
    gain: float | None = None  # the target, as a multiple of stock's speed
    share: float | None = None  # or as a share of the limit
    max_rss_mib: int | None = None


ROWS = [
    Row("lat8", Case("tag_lat", 8), "hop_us", gain=7),
    Row("lat8host", Case("tag_lat", 8, "gpu,host"), "hop_to_host_us", gain=1.3),
    Row("lat1m", Case("tag_lat", MIB), "pipeline_gb_s", gain=1.15),
    Row("rate8", Case("tag_bw", 8), "copies_per_s", gain=3),
    Row("bw64k", Case("tag_bw", 64 * KIB), "pipeline_gb_s", gain=1.6),
    Row("am10m", Case("ucp_am_bw", 10 * MIB), "pipeline_gb_s", share=0.92, max_rss_mib=300),
    Row("bw64m", Case("tag_bw", 64 * MIB), "pipeline_gb_s", share=0.92, max_rss_mib=300),
    Row("put1m", Case("ucp_put_bw", MIB), "pipeline_gb_s", gain=30),
    Row("get1m", Case("ucp_get", MIB), "pipeline_gb_s", gain=20),
]

UNHARMED = [Case("tag_lat", 8, "host"), Case("ucp_am_bw", 10 * MIB)]
NO_HOOKS = {"UCX_MEM_CUDA_HOOK_MODE": "none"}  # skua then has UCP ask the driver about every buffer
QUICK_HOOKS = {"UCX_MEM_BISTRO_GRACE_DURATION": "0"}  # UCX otherwise waits 50 ms for each function that it patches
HARM_TOLERANCE = 0.03
START_UP_TOLERANCE_MS = 20
CURVE_TOLERANCE = 0.05


def curve(test: str, max_size: int) -> list[Case]:
    """Stock UCX pins memory for all that is in flight, so the largest sizes get a smaller window."""
    sizes = [8 << shift for shift in range(26) if 8 << shift <= max_size]
    return [Case(test, size, window=4 if size >= 32 * MIB and test == "tag_bw" else 0) for size in sizes]


@dataclass(frozen=True)
class Config:
    name: str
    kind: str  # "stock", "tuned" or "skua"
    environment: dict[str, str] = field(hash=False)

    def without_transport_list(self) -> "Config":
        kept = {name: value for name, value in self.environment.items() if name not in ("UCX_TLS", "UCX_SKUA_ROUTES")}
        return Config(self.name, self.kind, kept)


# Tried on every row. The report shows the best of these and the defaults.
TUNINGS = {
    "large fragments": {
        "UCX_RMA_PPLN_ENABLE": "y",
        "UCX_RNDV_FRAG_SIZE": "host:2M,cuda:4M",
        "UCX_RNDV_FRAG_ALLOC_COUNT": "host:32,cuda:128",
    },
    "always rendezvous": {
        "UCX_RMA_PPLN_ENABLE": "y",
        "UCX_RNDV_THRESH": "0",
        "UCX_RNDV_FRAG_SIZE": "host:256K,cuda:4M",
    },
}


def configs(memory: str, modules: str, extra: dict[str, str], variants: list[dict[str, str]]) -> list[Config]:
    """Both sides are held to the staged route, which is what a host without GPUDirect gets."""
    on_gpu = memory != "host"
    stock = {"UCX_TLS": "sm" + f",{memory}_copy" * on_gpu}
    skua = {"UCX_TLS": "skua_shm" + f",skua_{memory}" * on_gpu, "UCX_SKUA_ROUTES": "staged",
            "UCX_MODULE_DIR": modules, **extra}
    return [
        Config("stock", "stock", stock),
        *(Config(name, "tuned", stock | tuning) for name, tuning in TUNINGS.items()),
        Config("skua", "skua", skua),
        *(Config(f"skua {number}", "skua", skua | variant) for number, variant in enumerate(variants, 1)),
    ]
