#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/host/kernel.h"
#include "base/host/machine.h"
#include "base/settings.h"
#include "md/gpu/runtime.h"
#include "md/gpu/vendor_table.h"
#include "md/route/reason.h"

// Which routes a GPU and a NIC can take. These are pure functions of facts, and serve both the transports
// and skua_info.
namespace skua::md {

// What is known of a GPU and a NIC. A fact left at its default is unknown.
struct Pairing {
  const RouteRules& rules;
  host::Kernel kernel{};
  host::Cpu cpu{};
  host::GpuStack stack{};  // without its GPUs
  host::Gpu gpu{};
  host::Nic nic{};
  Device device{};
  std::optional<bool> nic_imports_dmabuf{};

  // Takes from `machine` what it says of `device` and of the NIC's name.
  void locate(const host::Machine& machine);
};

// How a driver lets another process map a kind of memory.
enum class Sharing : std::uint8_t { handle, descriptor, none };

// A kind of GPU memory, as skua_info names it.
struct MemoryClass {
  std::string_view name;
  Sharing sharing;
};

// One vendor's part in the decision. It needs no vendor library, so a snapshot can be judged anywhere.
struct RouteRules {
  host::GpuFamily family;
  const char* maker;            // "AMD"
  std::uint64_t memory_types;   // a bit for each UCS memory type
  const char* copy_device;      // as in Vendor
  const char* allocator;        // of plain device memory: "hipMalloc"
  const char* visible_devices;  // the variables that hide GPUs from a process
  const char* container_flags;  // that give a container the GPUs
  std::span<const MemoryClass> memory_classes;
  // Where the driver silently falls back to host memory, only the host's facts tell whether dma-buf is
  // zero-copy. Elsewhere the device's attributes and a registration do.
  bool dmabuf_needs_host_facts;
  std::vector<Reason> (*dmabuf_reasons)(const Pairing& pairing);
  std::string (*describe_driver)(const host::GpuStack& stack);  // its kind and version
  const char* runtime_fix;
  const char* export_fix;
  const char* rdma_fix;
  const char* peer_memory_fix;
  // errno of a registration whose PCIe path the GPU's driver refuses; 0 if it has none.
  int topology_errno;
  // False where a NIC that is given a VMM pointer may pin other pages than the GPU's, and report success.
  bool peer_memory_takes_vmm = true;
};

std::span<const host::GpuFamily* const> gpu_families();

// A vendor that is not listed has no rules beyond its devices' attributes.
const RouteRules& rules_of(std::string_view vendor);

struct Verdict {
  Route route = Route::staged;
  bool worth_trying = true;
  bool expected = true;  // to work, by the facts
  std::vector<Reason> reasons{};
};

// The allowed routes through a NIC in their order, then those that the settings leave out.
std::vector<Verdict> judge_routes(const Settings& settings, const Pairing& pairing);

// What becomes of `verdict` when the settings leave its route out.
Verdict left_out(Verdict verdict);

// Why no zero-copy route may be tried on this GPU, whatever the NIC.
std::optional<Reason> judge_gpu(const Pairing& pairing);

// Why no zero-copy route may be tried on this allocation, whatever the host.
std::optional<Reason> judge_allocation(const Allocation& allocation);

Reason judge_refusal(Route route, const Pairing& pairing, const host::Limits& limits, const Error& error);

// Of the reasons why zero-copy routes failed, removes those whose fix would not help beside the others.
void drop_futile_advice(std::vector<Reason>& reasons);

// Set if pinning `bytes` more would come close to the limit on locked memory.
std::optional<Reason> judge_memlock(const host::Limits& limits, std::size_t bytes);

// Set if `root` could not use the file that UCX_SKUA_KERNEL_CONFIG names.
std::optional<Reason> judge_preferred_config(const host::Root& root, const std::string& path);

}  // namespace skua::md
