#include "md/route/plan.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "base/log.h"
#include "md/gpu/vendors.h"
#include "md/route/decision.h"
#include "md/route/path.h"

namespace skua::md {
namespace {

void log_skipped(const host::Root& root) {
  for (const host::Source& source : root.trail().sources) {
    if (source.outcome == host::Source::Outcome::skipped)
      log::diag("skipped {}: {}", source.path, source.why);
  }
}

// The caches are never destroyed: UCX may register memory while the process exits.
const host::Machine& live_machine() {
  static const auto& machine = *[] {
    auto root = host::Root::live();
    auto* collected = new host::Machine(host::collect_machine(root, gpu_families()));
    log::debug("collected the machine's facts");
    log_skipped(root);
    return collected;
  }();
  return machine;
}

const host::Kernel& live_kernel(const std::string& preferred_config) {
  static auto& kernels = *new std::map<std::string, host::Kernel>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const auto known = kernels.find(preferred_config); known != kernels.end()) return known->second;

  auto root = host::Root::live();
  const host::Kernel& kernel = kernels[preferred_config] = host::collect_kernel(root, preferred_config);
  log::debug("collected the kernel's facts: p2pdma {}, move_notify {}", name_of(kernel.p2pdma.state),
             name_of(kernel.move_notify.state));
  log_skipped(root);
  if (const auto reason = judge_preferred_config(root, preferred_config))
    log::warn("{}; fix: {}", reason->text, reason->fix);
  return kernel;
}

// A bit for each vendor's device memory type.
std::atomic<std::uint64_t> peer_memory_worked;

std::uint64_t vendor_bit(const Allocation& allocation) {
  return std::uint64_t{1} << vendor_of(*allocation.runtime).device_type;
}

host::Limits live_limits() {
  auto root = host::Root::live();
  return host::collect_limits(root);
}

// What the drivers say, without a look at the host.
Pairing pairing_of(const Allocation& allocation, const NicAnswers& nic) {
  return {.rules = rules_of(vendor_of(*allocation.runtime).name),
          .nic = {nic.name, {}},
          .device = allocation.runtime->devices()[allocation.device],
          .nic_imports_dmabuf = nic.imports_dmabuf};
}

Pairing located_pairing_of(const Allocation& allocation, const NicAnswers& nic) {
  Pairing pairing = pairing_of(allocation, nic);
  pairing.locate(live_machine());
  if ((peer_memory_worked & vendor_bit(allocation)) != 0) pairing.stack.peer_memory = {host::State::yes, ""};
  return pairing;
}

bool host_facts_matter(const Settings& settings, const Pairing& pairing,
                       const std::vector<Verdict>& verdicts) {
  const auto open = [](const Verdict& verdict) {
    return verdict.route == Route::dmabuf && verdict.worth_trying;
  };
  return pairing.rules.dmabuf_needs_host_facts && !settings.force_dmabuf &&
         std::ranges::any_of(verdicts, open);
}

}  // namespace

RoutePlan plan_routes(const Settings& settings, const Allocation& allocation, const NicAnswers& nic) {
  Pairing pairing = pairing_of(allocation, nic);
  const auto unfit = judge_allocation(allocation);
  auto verdicts = judge_routes(settings, pairing);
  if (!unfit && host_facts_matter(settings, pairing, verdicts)) {
    pairing.kernel = live_kernel(settings.kernel_config);
    pairing.locate(live_machine());
    verdicts = judge_routes(settings, pairing);
  }

  RoutePlan plan;
  for (Verdict& verdict : verdicts) {
    if (!settings.allows(verdict.route)) continue;
    if (verdict.route == Route::peermem && allocation.kind == MemoryKind::vmm &&
        !pairing.rules.peer_memory_takes_vmm) {
      plan.reasons.push_back(cannot("vmm-no-peer-memory",
                                    "this GPU's peer-memory client does not know VMM memory",
                                    fmt::format("allocate with {}", pairing.rules.allocator)));
      continue;
    }
    if (unfit && verdict.worth_trying && verdict.route != Route::staged) verdict.reasons = {*unfit};
    if (verdict.worth_trying && (!unfit || verdict.route == Route::staged)) {
      plan.routes.push_back(verdict.route);
      plan.zero_copy_expected |= verdict.expected && verdict.route != Route::staged;
      continue;
    }
    for (const Reason& reason : verdict.reasons) {
      if (reason.excludes() && std::ranges::count(plan.reasons, reason) == 0) plan.reasons.push_back(reason);
    }
  }
  return plan;
}

Reason explain_refusal(Route route, const Allocation& allocation, const NicAnswers& nic, const Error& error) {
  return judge_refusal(route, located_pairing_of(allocation, nic), live_limits(), error);
}

void note_registration(Route route, const Allocation& allocation) {
  if (route == Route::peermem) peer_memory_worked |= vendor_bit(allocation);
}

Reason explain_path_fault(const Allocation& allocation, const NicAnswers& nic) {
  const Pairing pairing = located_pairing_of(allocation, nic);
  return path_fault(pairing.gpu.place, pairing.nic.place);
}

std::optional<Reason> explain_memlock(std::size_t bytes) { return judge_memlock(live_limits(), bytes); }

}  // namespace skua::md
