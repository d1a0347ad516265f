#include <algorithm>

#include "md/route/decision.h"
#include "md/route/path.h"

// Where one of these conditions fails, a dma-buf registration still passes: amdgpu moves the buffer to host
// memory and says nothing.
namespace skua::md {
namespace {

using host::State;
using Finding = std::optional<Reason>;

constexpr MemoryClass kMemoryClasses[] = {
    {"device", Sharing::handle}, {"vmm", Sharing::descriptor}, {"pool", Sharing::descriptor}};
constexpr const char* kPeerClients[] = {"amdkfd"};
constexpr host::Version kKernelThatPins{6, 15, 0};
constexpr host::Version kDkmsThatPins{6, 14, 14};
constexpr const char* kShowConfigFix =
    "export UCX_SKUA_KERNEL_CONFIG=/path/to/config; containers: -v /boot:/host-boot:ro -v /usr:/host-usr:ro";
constexpr const char* kProbeFix = "skua_info --probe";

Finding judge_p2pdma(const Pairing& pairing) {
  const host::Fact& fact = pairing.kernel.p2pdma;
  if (fact.state == State::yes) return std::nullopt;
  if (fact.state == State::no) {
    return cannot("p2pdma-off", fmt::format("the kernel lacks CONFIG_PCI_P2PDMA ({})", fact.source),
                  "boot a kernel built with CONFIG_PCI_P2PDMA=y");
  }
  return unknown("p2pdma-unknown", "nothing tells whether the kernel has CONFIG_PCI_P2PDMA", kShowConfigFix);
}

Finding judge_move_notify(const Pairing& pairing) {
  const host::Fact& fact = pairing.kernel.move_notify;
  if (fact.state == State::yes) return std::nullopt;
  if (fact.state == State::no) {
    return cannot("move-notify-off",
                  fmt::format("the kernel lacks CONFIG_DMABUF_MOVE_NOTIFY ({})", fact.source),
                  "boot a kernel built with CONFIG_DMABUF_MOVE_NOTIFY=y");
  }
  return unknown("move-notify-unknown", "nothing tells whether the kernel has CONFIG_DMABUF_MOVE_NOTIFY",
                 kShowConfigFix);
}

Finding judge_path(const Pairing& pairing) {
  const State accepted = kernel_accepts_path(pairing.cpu, pairing.gpu.place, pairing.nic.place);
  if (accepted == State::yes) return std::nullopt;
  if (accepted == State::unknown)
    return unknown("pcie-path-unknown", "nothing tells whether the kernel accepts the PCIe path", kProbeFix);
  const PciPath path = path_between(pairing.gpu.place, pairing.nic.place);
  const bool acs = path.below_root_complex();
  return cannot(
      "pcie-path-refused",
      fmt::format("{}, and the kernel allows no peer-to-peer DMA through this CPU's host bridge",
                  acs ? "ACS redirects at the shared switch" : "the GPU and the NIC share no switch"),
      acs ? acs_fix(path) : "put the GPU and the NIC on one PCIe switch");
}

// udev may rename a NIC, so its PCI driver tells more than its name.
State nic_pins(const host::Nic& nic) {
  constexpr std::string_view pinning[] = {"bnxt", "efa", "irdma", "ice", "i40e", "idpf"};
  for (const std::string_view name : {std::string_view(nic.place.driver), std::string_view(nic.name)}) {
    if (name.starts_with("mlx5")) return State::no;
    if (std::ranges::any_of(pinning, [&](std::string_view start) { return name.starts_with(start); }))
      return State::yes;
  }
  return State::unknown;
}

// A DKMS module takes the place of the kernel's own, whatever the kernel's version.
State amdgpu_pins_in_vram(const Pairing& pairing) {
  if (pairing.stack.has_version.state == State::unknown) return State::unknown;
  const bool dkms = pairing.stack.has_version.state == State::yes;
  const auto version = host::parse_version(dkms ? pairing.stack.version : pairing.kernel.release);
  if (!version) return State::unknown;
  return *version >= (dkms ? kDkmsThatPins : kKernelThatPins) ? State::yes : State::no;
}

Finding judge_pinning(const Pairing& pairing) {
  const State nic = nic_pins(pairing.nic);
  const State amdgpu = amdgpu_pins_in_vram(pairing);
  if (nic == State::no || amdgpu == State::yes) return std::nullopt;
  if (nic == State::unknown || amdgpu == State::unknown) {
    return unknown("vram-pinning-unknown",
                   "the NIC's driver may pin dma-bufs, and this amdgpu may then move them to host memory",
                   kProbeFix);
  }
  const std::string driver =
      pairing.stack.version.empty() ? "Linux " + pairing.kernel.release : "DKMS " + pairing.stack.version;
  return cannot(
      "vram-pinning-unsupported",
      fmt::format("the NIC's driver pins dma-bufs, and amdgpu of {} pins only in host memory", driver),
      "use amdgpu of Linux 6.15 or later, or amdgpu-dkms 6.14.14 or later");
}

Finding judge_bar(const Pairing& pairing) {
  const host::Gpu& gpu = pairing.gpu;
  const auto visible = gpu.visible_bytes ? gpu.visible_bytes : gpu.bar_bytes;
  // Firmware keeps a little of the VRAM to itself, even behind a large BAR.
  if (!visible || !gpu.memory_bytes || *visible >= *gpu.memory_bytes / 10 * 9) return std::nullopt;
  return cannot("vram-beyond-bar",
                fmt::format("the GPU's BAR shows {} of its {} of VRAM", host::format_bytes(*visible),
                            host::format_bytes(*gpu.memory_bytes)),
                "enable Resizable BAR and Above 4G Decoding in the firmware");
}

std::vector<Reason> dmabuf_reasons(const Pairing& pairing) {
  std::vector<Reason> reasons;
  if (pairing.device.unified_memory) return reasons;  // its buffers lie in host memory from the start
  for (const auto judge : {judge_p2pdma, judge_move_notify, judge_path, judge_pinning, judge_bar}) {
    if (auto reason = judge(pairing)) reasons.push_back(std::move(*reason));
  }
  return reasons;
}

std::string describe_driver(const host::GpuStack& stack) {
  if (!stack.version.empty()) return "amdgpu DKMS " + stack.version;
  return stack.has_version.state == State::no ? "in-tree amdgpu" : "amdgpu of unknown version";
}

}  // namespace

extern constinit const RouteRules kRocmRouteRules{
    .family = {.name = "rocm",
               .pci_vendor = 0x1002,
               .module = "amdgpu",
               .banner_path = nullptr,
               .memory_attribute = "mem_info_vram_total",
               .visible_attribute = "mem_info_vis_vram_total",
               .spilled_attribute = "mem_info_gtt_used",
               .peer_clients = kPeerClients,
               .peer_modules = {}},
    .maker = "AMD",
    .memory_types = 1U << UCS_MEMORY_TYPE_ROCM | 1U << UCS_MEMORY_TYPE_ROCM_MANAGED,
    .copy_device = "rocm_cpy",
    .allocator = "hipMalloc",
    .visible_devices = "ROCR_VISIBLE_DEVICES",
    .container_flags = "--device /dev/kfd --device /dev/dri",
    .memory_classes = kMemoryClasses,
    .dmabuf_needs_host_facts = true,
    .dmabuf_reasons = dmabuf_reasons,
    .describe_driver = describe_driver,
    .runtime_fix =
        "install ROCm; sudo usermod -aG render,video $USER; containers: --device /dev/kfd --device /dev/dri",
    .export_fix = "use ROCm 5.6 or later, with amdgpu of Linux 6.4 or later or that release's amdgpu-dkms",
    .rdma_fix = "enable Resizable BAR and Above 4G Decoding in the firmware",
    .peer_memory_fix = "install amdgpu-dkms on top of an RDMA stack with peer memory (DOCA, MLNX_OFED)",
    .topology_errno = 0,
    .peer_memory_takes_vmm = false,  // ROCm 6.3 backs a reservation with host pages
};

}  // namespace skua::md
