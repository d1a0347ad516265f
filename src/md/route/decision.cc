#include "md/route/decision.h"

#include <algorithm>
#include <cerrno>

#include "md/route/path.h"

namespace skua::md {
namespace {

using host::State;

constexpr RouteRules kNoRules{
    .family = {},
    .maker = "GPU",
    .memory_types = 0,
    .copy_device = "",
    .allocator = "",
    .visible_devices = "",
    .container_flags = "",
    .memory_classes = {},
    .dmabuf_needs_host_facts = false,
    .dmabuf_reasons = [](const Pairing&) { return std::vector<Reason>(); },
    .describe_driver = [](const host::GpuStack& stack) { return stack.version; },
    .runtime_fix = "install the GPU's runtime",
    .export_fix = "update the GPU's driver",
    .rdma_fix = "use a GPU that supports RDMA",
    .peer_memory_fix = "load the GPU's peer-memory client",
    .topology_errno = 0,
};

std::string plain_memory_fix() {
  std::string calls;
  for (const RouteRules* vendor : vendor_table())
    calls += (calls.empty() ? "" : " or ") + std::string(vendor->allocator);
  return "allocate communication buffers with " + calls;
}

Reason no_peer_memory(const Pairing& pairing) {
  return cannot("peer-memory-missing",
                fmt::format("no peer-memory client for {} GPUs shows in /sys", pairing.rules.maker),
                pairing.rules.peer_memory_fix);
}

Reason no_nic_dmabuf(const Pairing& pairing) {
  return cannot("nic-no-dmabuf", fmt::format("the driver of {} cannot register a dma-buf", pairing.nic.name),
                "use Linux 5.12 and rdma-core 34 or later, with a NIC driver that imports dma-bufs (mlx5, "
                "bnxt_re, efa, irdma)");
}

std::vector<Reason> dmabuf_reasons(const Settings& settings, const Pairing& pairing) {
  std::vector<Reason> reasons = pairing.rules.dmabuf_reasons(pairing);
  for (Reason& reason : reasons) {
    if (!settings.force_dmabuf || !reason.excludes()) continue;
    reason.kind = Reason::Kind::warning;
    reason.text += " (overruled by UCX_SKUA_FORCE_DMABUF)";
  }
  if (pairing.device.exports_dmabuf == false) {
    reasons.push_back(cannot("gpu-no-dmabuf",
                             fmt::format("the driver reports no dma-buf export on {}", pairing.device.name),
                             pairing.rules.export_fix));
  }
  if (pairing.nic_imports_dmabuf == false) reasons.push_back(no_nic_dmabuf(pairing));
  return reasons;
}

Verdict judge_route(Route route, const Settings& settings, const Pairing& pairing) {
  Verdict verdict{route};
  if (route == Route::staged) return verdict;
  if (const auto reason = judge_gpu(pairing)) {
    verdict.reasons = {*reason};
  } else if (route == Route::dmabuf) {
    verdict.reasons = dmabuf_reasons(settings, pairing);
  }
  verdict.expected = verdict.worth_trying = std::ranges::none_of(verdict.reasons, &Reason::excludes);
  if (route != Route::peermem || !verdict.worth_trying) return verdict;

  // Some clients leave no entry, so the route stays worth a try.
  if (pairing.stack.peer_memory.state == State::no) {
    verdict.expected = false;
    verdict.reasons = {no_peer_memory(pairing)};
  } else if (pairing.stack.peer_memory.state == State::unknown) {
    verdict.reasons = {unknown("peer-memory-unknown", "a peer-memory client's entry could not be read",
                               "skua_info --probe")};
  }
  return verdict;
}

}  // namespace

Verdict left_out(Verdict verdict) {
  // Where the route would not have worked, the setting is not what stands in the way.
  if (verdict.expected) {
    verdict.reasons = {chosen("route-disabled",
                              fmt::format("UCX_SKUA_ROUTES leaves out {}", name_of(verdict.route)),
                              "unset UCX_SKUA_ROUTES")};
  }
  verdict.expected = verdict.worth_trying = false;
  return verdict;
}

void Pairing::locate(const host::Machine& machine) {
  cpu = machine.cpu;
  for (const host::GpuStack& candidate : machine.stacks) {
    if (rules.family.name == nullptr || candidate.family != rules.family.name) continue;
    stack = candidate;
    for (const host::Gpu& listed : std::exchange(stack.gpus, {})) {
      if (listed.place.address == device.pci_address) gpu = listed;
    }
  }
  const auto found = std::ranges::find(machine.nics, nic.name, &host::Nic::name);
  if (found != machine.nics.end()) nic = *found;
}

std::span<const host::GpuFamily* const> gpu_families() {
  static const auto& families = *[] {
    auto* all = new std::vector<const host::GpuFamily*>;  // outlives every exit handler
    for (const RouteRules* vendor : vendor_table()) all->push_back(&vendor->family);
    return all;
  }();
  return families;
}

const RouteRules& rules_of(std::string_view vendor) {
  for (const RouteRules* rules : vendor_table()) {
    if (vendor == rules->family.name) return *rules;
  }
  return kNoRules;
}

std::vector<Verdict> judge_routes(const Settings& settings, const Pairing& pairing) {
  std::vector<Verdict> verdicts;
  verdicts.reserve(3);
  for (const Route route : settings.routes) {
    if (!is_intra_node(route)) verdicts.push_back(judge_route(route, settings, pairing));
  }
  for (const Route route : {Route::dmabuf, Route::peermem, Route::staged}) {
    if (!settings.allows(route)) verdicts.push_back(left_out(judge_route(route, settings, pairing)));
  }
  return verdicts;
}

std::optional<Reason> judge_gpu(const Pairing& pairing) {
  if (pairing.device.supports_rdma == false) {
    return cannot("gpu-no-rdma",
                  fmt::format("the driver reports no GPUDirect RDMA on {}", pairing.device.name),
                  pairing.rules.rdma_fix);
  }
  // A runtime that lists the GPU has settled this.
  const std::string& driver = pairing.gpu.place.driver;
  const char* wanted = pairing.rules.family.module;
  if (!pairing.device.name.empty() || driver.empty() || wanted == nullptr || driver == wanted)
    return std::nullopt;
  return cannot("gpu-wrong-driver", fmt::format("the GPU is bound to {}, not to {}", driver, wanted),
                fmt::format("sudo driverctl set-override {} {}", pairing.gpu.place.address, wanted));
}

std::optional<Reason> judge_allocation(const Allocation& allocation) {
  if (allocation.kind == MemoryKind::managed) {
    return cannot("managed-memory", "managed memory can move, so a NIC cannot be given its pages",
                  plain_memory_fix());
  }
  if (allocation.kind == MemoryKind::pool) {
    return cannot("pool-memory", "memory from a stream-ordered pool is not safe to export",
                  plain_memory_fix());
  }
  if (allocation.rdma_capable) return std::nullopt;
  return cannot("buffer-no-rdma", "the driver reports that this allocation is not capable of RDMA",
                allocation.kind == MemoryKind::vmm
                    ? "create it with the RDMA flag (allocFlags.gpuDirectRDMACapable = 1)"
                    : plain_memory_fix());
}

Reason judge_refusal(Route route, const Pairing& pairing, const host::Limits& limits, const Error& error) {
  const auto with_evidence = [&](Reason reason) {
    reason.text = fmt::format("{}: {}", error.message, reason.text);
    return reason;
  };
  const int number = error.system_error;
  if (number != 0 && number == pairing.rules.topology_errno) {
    return with_evidence(
        cannot("topology-refused",
               fmt::format("the {} driver refuses the PCIe path to the NIC", pairing.rules.maker),
               "choose a NIC on the GPU's PCIe switch with UCX_NET_DEVICES, or boot with iommu=pt"));
  }
  if (route == Route::dmabuf && (number == EOPNOTSUPP || number == EPROTONOSUPPORT))
    return with_evidence(no_nic_dmabuf(pairing));
  if (route == Route::peermem && number != ENOMEM && pairing.stack.peer_memory.state == State::no)
    return with_evidence(no_peer_memory(pairing));
  if (number == EMFILE || number == ENFILE)
    return cannot("out-of-descriptors", error.message, "ulimit -n 65536");
  if (number == ENOMEM || number == ENOSPC || error.status == UCS_ERR_NO_MEMORY) {
    if (const auto memlock = limits.may_exceed_memlock ? std::nullopt : judge_memlock(limits, 0))
      return with_evidence(*memlock);
    const std::string size =
        pairing.gpu.bar_bytes ? host::format_bytes(*pairing.gpu.bar_bytes) : "size unknown";
    return with_evidence(cannot("bar-full", fmt::format("the GPU's BAR ({}) may be full", size),
                                "enable Resizable BAR and Above 4G Decoding in the firmware, or communicate "
                                "from smaller allocations"));
  }
  return cannot("registration-refused", error.message, "skua_info --probe; sudo dmesg | tail");
}

void drop_futile_advice(std::vector<Reason>& reasons) {
  const auto out_of_room = [](const Reason& reason) {
    return reason.code == "bar-full" || reason.code == "memlock-low";
  };
  if (std::ranges::none_of(reasons, out_of_room)) return;
  // Every zero-copy route needs that room.
  std::erase_if(reasons, [](const Reason& reason) {
    return reason.code == "peer-memory-missing" || reason.code == "registration-refused";
  });
}

std::optional<Reason> judge_memlock(const host::Limits& limits, std::size_t bytes) {
  // Rounding to pages, and the queues that the caller pins along with its buffers.
  constexpr std::uint64_t kSlack = std::uint64_t{1} << 20;
  const std::uint64_t needed = limits.pinned_bytes + bytes + kSlack;
  if (!limits.memlock_bytes || *limits.memlock_bytes >= needed) return std::nullopt;
  return cannot("memlock-low",
                fmt::format("the memlock limit (RLIMIT_MEMLOCK, ulimit -l) is {}, and at least {} is needed",
                            host::format_bytes(*limits.memlock_bytes), host::format_bytes(needed)),
                "ulimit -l unlimited; Slurm: PropagateResourceLimitsExcept=MEMLOCK in slurm.conf; systemd: "
                "LimitMEMLOCK=infinity; containers: --ulimit memlock=-1");
}

std::optional<Reason> judge_preferred_config(const host::Root& root, const std::string& path) {
  const auto& sources = root.trail().sources;
  const auto source = std::ranges::find(sources, root.to_host_path(path), &host::Source::path);
  if (path.empty() || source == sources.end() || source->outcome == host::Source::Outcome::read)
    return std::nullopt;
  return warning("kernel-config-unusable",
                 fmt::format("UCX_SKUA_KERNEL_CONFIG={} is passed over: {}", source->path,
                             source->why.empty() ? "no such file" : source->why),
                 "point it at a copy of the running kernel's config, or unset UCX_SKUA_KERNEL_CONFIG");
}

}  // namespace skua::md
