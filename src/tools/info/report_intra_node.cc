#include <algorithm>

#include "md/route/intra_node.h"
#include "tools/info/report.h"

namespace skua::info {
namespace {

using md::Reason;
using Outcome = Trial::Outcome;

// Either GPU may start a transfer, so both directions count.
md::IntraNodeFacts facts_of(const Survey& survey, const GpuEntry& a, const GpuEntry& b) {
  md::IntraNodeFacts facts{a.vendor == b.vendor, std::nullopt};
  if (a.index == b.index && a.device.pci_address == b.device.pci_address) facts.peer_access_error = "";
  const DriverAnswer* driver = survey.driver(a.vendor);
  if (driver == nullptr) return facts;
  for (const PeerAccess& access : driver->peer_access) {
    const bool theirs = (access.device == a.index && access.peer == b.index) ||
                        (access.device == b.index && access.peer == a.index);
    if (theirs && facts.peer_access_error.value_or("").empty()) facts.peer_access_error = access.error;
  }
  return facts;
}

std::optional<Reason> judge_wire(const Survey& survey) {
  const UcxList transports = survey.ucx_list("UCX_TLS", &UcxAnswer::transports, UcxList::Kind::transports);
  const UcxList devices = survey.ucx_list("UCX_SHM_DEVICES", &UcxAnswer::shm_devices, UcxList::Kind::devices);
  const UcxList modules = survey.ucx_list("UCX_MODULES", &UcxAnswer::modules, UcxList::Kind::modules);
  for (const auto& [list, name] :
       {std::pair{&transports, "skua_shm"}, {&devices, "memory"}, {&modules, "skuashm"}}) {
    if (list->allows(name)) continue;
    return md::chosen("shm-not-selected", list->explain(name) + ", so skua_shm carries nothing",
                      list->fix(name));
  }
  return std::nullopt;
}

// The trial that stands for a route: only ipc depends on how the driver shares the memory.
std::optional<IntraNodeTrial> trial_for(const GpuPair& pair, Route route, const md::MemoryClass& memory) {
  if (!pair.gpu.index || !pair.peer.index) return std::nullopt;
  return IntraNodeTrial{{pair.gpu.vendor, *pair.gpu.index, "", route},
                        pair.peer.vendor,
                        *pair.peer.index,
                        route == Route::ipc && memory.sharing == md::Sharing::descriptor};
}

// A trial outranks the facts. Returns false if a job would go on to the next route.
bool settle(const Survey& survey, const IntraNodeTrial& wanted, MemoryRoute& way) {
  const auto& trials = survey.answers.intra_node_trials;
  const auto trial = std::ranges::find(trials, wanted.subject(), &IntraNodeTrial::subject);
  if (trial == trials.end()) {
    way.untried = wanted;
    return true;
  }
  const std::string evidence = fmt::format("over {}, {}", name_of(wanted.route), trial->detail);
  if (trial->outcome == Outcome::verified) {
    way.confidence = Confidence::verified;
    std::erase_if(way.reasons, [](const Reason& reason) { return reason.kind == Reason::Kind::unknown; });
  } else if (trial->outcome == Outcome::refused) {
    way.reasons.push_back(md::cannot("sharing-refused", evidence,
                                     "leave UCX_SKUA_RELAY_BYTES of each GPU free; containers: --ipc host"));
    return false;
  } else if (trial->outcome == Outcome::fault || trial->outcome == Outcome::died) {
    way.route.reset();
    way.reasons.push_back(md::cannot(
        "intra-node-fault", evidence,
        wanted.route == Route::staged ? "UCX_LOG_LEVEL=diag skua_info --probe"
                                      : "turn ACS off in the firmware, or boot with iommu=pt; " +
                                            fix_by_leaving_out(survey.settings, {Route::ipc, Route::relay})));
  } else {
    way.reasons.push_back(undecided(*trial));
  }
  return true;
}

MemoryRoute judge_memory(const Survey& survey, const GpuPair& pair, const md::MemoryClass& memory) {
  MemoryRoute way{memory.name, std::nullopt};
  if (const auto off = judge_wire(survey)) {
    way.reasons = {*off};
    return way;
  }
  const auto verdicts = md::judge_intra_node(survey.settings, facts_of(survey, pair.gpu, pair.peer), memory);
  auto taken = verdicts.begin();
  for (; taken != verdicts.end(); ++taken) {
    add_reasons(way.reasons, taken->reasons);
    if (!taken->expected) continue;
    way.route = taken->route;
    const auto trial = trial_for(pair, taken->route, memory);
    if (!trial || settle(survey, *trial, way)) break;
    way.route.reset();
  }
  // What keeps the faster routes out.
  for (auto other = taken; way.route && ++other != verdicts.end();) {
    if (other->route != Route::ipc && !(other->route == Route::relay && way.route == Route::staged)) continue;
    add_reasons(way.reasons,
                other->expected ? std::vector{outranked(*way.route, other->route)} : other->reasons);
  }
  return way;
}

}  // namespace

std::vector<GpuPair> judge_gpu_pairs(const Survey& survey) {
  std::vector<GpuEntry> gpus = survey.gpus();
  std::erase_if(gpus, [&](const GpuEntry& gpu) {
    const auto unfit = md::judge_gpu(survey.pairing(gpu, nullptr));
    return !gpu.index && (survey.driver(gpu.vendor) != nullptr || unfit);
  });
  std::vector<GpuPair> pairs;
  for (auto gpu = gpus.begin(); gpu != gpus.end(); ++gpu) {
    for (auto peer = gpu; peer != gpus.end(); ++peer) {
      GpuPair& pair = pairs.emplace_back(GpuPair{*gpu, *peer});
      // Between two vendors all memory is alike, and the longer list names more of it.
      const auto classes = std::ranges::max(md::rules_of(gpu->vendor).memory_classes,
                                            md::rules_of(peer->vendor).memory_classes, {},
                                            [](const auto& list) { return list.size(); });
      for (const md::MemoryClass& memory : classes) pair.routes.push_back(judge_memory(survey, pair, memory));
    }
  }
  return pairs;
}

}  // namespace skua::info
