#include "md/route/decision.h"

namespace skua::md {
namespace {

constexpr MemoryClass kMemoryClasses[] = {{"device", Sharing::handle},      {"vmm-fd", Sharing::descriptor},
                                          {"pool-fd", Sharing::descriptor}, {"vmm", Sharing::none},
                                          {"pool", Sharing::none},          {"managed", Sharing::none}};
constexpr const char* kPeerClients[] = {"nv_mem", "nv_mem_nc"};
constexpr const char* kPeerModules[] = {"nvidia_peermem", "nv_peer_mem"};
constexpr const char* kOpenModuleFix = "install NVIDIA's open kernel modules (package nvidia-open)";
constexpr int kKernelNotSupported = 524;  // ENOTSUPP, which no header for user space has

bool is_closed_module(const host::GpuStack& stack) {
  return stack.banner.find("Kernel Module") != std::string::npos &&
         stack.banner.find("Open") == std::string::npos;
}

std::string describe_driver(const host::GpuStack& stack) {
  const bool open = stack.banner.find("Open Kernel Module") != std::string::npos;
  std::string version = stack.version;
  for (std::string_view rest = stack.banner; version.empty() && !rest.empty();) {
    if (const std::string_view word = host::take_word(rest); host::parse_version(word)) version = word;
  }
  return fmt::format("{}kernel module {}",
                     open                      ? "open "
                     : is_closed_module(stack) ? "closed "
                                               : "",
                     version.empty() ? "unknown" : version);
}

// Neither kernel option matters, and the device's own attributes outrank the kind of module.
std::vector<Reason> dmabuf_reasons(const Pairing& pairing) {
  if (pairing.device.exports_dmabuf) return {};
  if (is_closed_module(pairing.stack)) {
    return {
        cannot("nvidia-closed-module", "NVIDIA's closed kernel module exports no dma-buf", kOpenModuleFix)};
  }
  return {unknown("gpu-attributes-unknown", "the driver has not said whether this GPU exports dma-bufs",
                  "run skua_info on the host, with the GPU's runtime installed")};
}

}  // namespace

extern constinit const RouteRules kCudaRouteRules{
    .family = {.name = "cuda",
               .pci_vendor = 0x10de,
               .module = "nvidia",
               .banner_path = "/proc/driver/nvidia/version",
               .memory_attribute = nullptr,
               .visible_attribute = nullptr,
               .spilled_attribute = nullptr,
               .peer_clients = kPeerClients,
               .peer_modules = kPeerModules},
    .maker = "NVIDIA",
    .memory_types = 1U << UCS_MEMORY_TYPE_CUDA | 1U << UCS_MEMORY_TYPE_CUDA_MANAGED,
    .copy_device = "cuda",
    .allocator = "cudaMalloc",
    .visible_devices = "CUDA_VISIBLE_DEVICES",
    .container_flags = "--gpus all",
    .memory_classes = kMemoryClasses,
    .dmabuf_needs_host_facts = false,
    .dmabuf_reasons = dmabuf_reasons,
    .describe_driver = describe_driver,
    .runtime_fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES; containers: --gpus all",
    .export_fix = kOpenModuleFix,
    .rdma_fix = "none: NVIDIA leaves it off on GeForce cards, and no supported switch changes that",
    .peer_memory_fix = "sudo modprobe nvidia_peermem  # needs the RDMA stack of DOCA or MLNX_OFED",
    .topology_errno = kKernelNotSupported,
};

}  // namespace skua::md
