#include "tools/info/inquiry.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "md/gpu/vendors.h"
#include "tools/info/child.h"
#include "tools/info/loopback.h"
#include "tools/info/report.h"
#include "tools/info/trials.h"
#include "tools/info/ucx_side.h"

namespace skua::info {
namespace {

using Outcome = Trial::Outcome;
using Work = std::function<void(const Announce&)>;

// After so many hangs and crashes the picture is clear, and each further one costs the time limit.
constexpr int kMostDeaths = 3;

// With these arguments a call does nothing: it passes or fails with EINVAL or EBADF, unless it is denied.
struct SystemCall {
  const char* name;
  long number;
  long first_argument;
};
constexpr SystemCall kSystemCalls[] = {{"get_mempolicy", SYS_get_mempolicy, 0},
                                       {"mbind", SYS_mbind, 0},
                                       {"process_vm_readv", SYS_process_vm_readv, 0},
#ifdef SYS_pidfd_getfd
                                       {"pidfd_getfd", SYS_pidfd_getfd, -1}
#endif
};

std::vector<PeerAccess> ask_peer_access(md::Runtime& runtime) {
  std::vector<PeerAccess> answers;
  const int count = static_cast<int>(runtime.devices().size());
  for (int device = 0; device < count; ++device) {
    for (int peer = 0; peer < count; ++peer) {
      if (peer == device) continue;
      const Result<> access = runtime.check_peer_access(device, runtime.devices()[peer].id);
      answers.push_back({device, peer, access ? "" : access.error().message});
    }
  }
  return answers;
}

void ask_driver(Answers& answers, std::string_view name, const Announce& announce) {
  load_plugins();
  for (const md::Vendor* vendor : md::vendors()) {
    if (name != vendor->name) continue;
    announce(fmt::format("asking the {} driver", md::rules_of(name).maker));
    const auto& runtime = md::runtime_of(*vendor);
    if (runtime) {
      const auto devices = (*runtime)->devices();
      answers.drivers.push_back({vendor->name,
                                 (*runtime)->driver_version(),
                                 "",
                                 {devices.begin(), devices.end()},
                                 ask_peer_access(**runtime)});
    } else {
      answers.drivers.push_back({vendor->name, "", runtime.error().message, {}});
    }
  }
}

void ask_system_calls(Answers& answers, std::chrono::seconds limit) {
  for (const SystemCall& call : kSystemCalls) {
    Answers scratch;
    const auto death = in_child(scratch, limit, [&](const Announce& announce) {
      announce(call.name);
      if (syscall(call.number, call.first_argument, 0L, 0L, 0L, 0L, 0L) < 0 &&
          (errno == EPERM || errno == EACCES))
        scratch.denied_calls.emplace_back(call.name);
    });
    // A filter may kill the caller.
    const bool denied = death ? death->starts_with(call.name) : !scratch.denied_calls.empty();
    if (denied) answers.denied_calls.emplace_back(call.name);
  }
}

// Takes the routes in the order in which skua_rc would, up to the first that registers.
void try_pair(Survey& survey, const GpuEntry& gpu, const NicPort& port, Depth depth,
              const Announce& announce) {
  const md::Pairing pairing = survey.pairing(gpu, &port);
  for (const md::Verdict& verdict : md::judge_routes(survey.settings, pairing)) {
    if (!verdict.worth_trying) continue;
    if (verdict.route == Route::staged) return;
    if (survey.trial(gpu, port.name, verdict.route) == nullptr) {
      Trial& trial =
          survey.answers.trials.emplace_back(Trial{gpu.vendor, *gpu.index, port.name, verdict.route});
      try_zero_copy(trial, pairing, port, depth == Depth::transfer, announce);
    }
    if (survey.trial(gpu, port.name, verdict.route)->outcome != Outcome::refused) return;
  }
}

// Runs `work`, and books a death on the trial that it interrupted. Returns whether there was one.
bool dies(Survey& survey, std::chrono::seconds limit, const Work& work) {
  const auto death = in_child(survey.answers, limit, work);
  if (!death) return false;
  const auto running = [](auto& trials) -> Trial* {
    return !trials.empty() && trials.back().outcome == Outcome::running ? &trials.back() : nullptr;
  };
  Trial* trial = running(survey.answers.trials);
  if (trial == nullptr) trial = running(survey.answers.intra_node_trials);
  if (trial != nullptr) {
    trial->outcome = Outcome::died;
    trial->detail = *death;
  } else if (std::ranges::count(survey.answers.accidents, *death) == 0) {
    survey.answers.accidents.push_back(*death);
  }
  return true;
}

void try_pairs(Survey& survey, const std::vector<GpuEntry>& gpus, Depth depth, std::chrono::seconds limit) {
  const Work work = [&](const Announce& announce) {
    load_plugins();
    for (const GpuEntry& gpu : gpus) {
      for (const NicPort& port : survey.ports) {
        if (!judge_port(survey, port)) try_pair(survey, gpu, port, depth, announce);
      }
    }
  };
  int deaths = 0;
  while (dies(survey, limit, work) && ++deaths < kMostDeaths) continue;
}

// The pairs that stage, and the nearest working NIC in any case; with none, shared memory.
std::vector<std::string> staging_wires(const Report& report, const GpuEntry& gpu) {
  std::vector<std::string> wires;
  const Pair* nearest = nullptr;
  for (const Pair& pair : report.pairs) {
    if (pair.gpu.vendor != gpu.vendor || pair.gpu.index != gpu.index || !pair.route) continue;
    if (pair.route == Route::staged) wires.push_back(pair.nic);
    if (nearest == nullptr || pair.distance < nearest->distance) nearest = &pair;
  }
  if (wires.empty()) wires.push_back(nearest != nullptr ? nearest->nic : "");
  return wires;
}

void measure_staging(Survey& survey, const std::vector<GpuEntry>& gpus, std::chrono::seconds limit) {
  const Report report = judge(survey);
  int deaths = 0;
  for (const GpuEntry& gpu : gpus) {
    for (const std::string& wire : staging_wires(report, gpu)) {
      const Work work = [&](const Announce& announce) {
        try_staged(survey.answers.trials.emplace_back(Trial{gpu.vendor, *gpu.index, wire}), announce);
      };
      if (dies(survey, limit, work) && ++deaths == kMostDeaths) return;
    }
  }
}

// Which one is next depends on the outcomes so far.
std::optional<IntraNodeTrial> next_intra_node_trial(const Survey& survey) {
  for (const GpuPair& pair : judge_gpu_pairs(survey)) {
    for (const MemoryRoute& way : pair.routes) {
      if (way.untried) return way.untried;
    }
  }
  return std::nullopt;
}

void try_gpu_pairs(Survey& survey, std::chrono::seconds limit) {
  const auto next = [&] {
    const auto trial = next_intra_node_trial(survey);
    return trial ? &survey.answers.intra_node_trials.emplace_back(*trial) : nullptr;
  };
  for (int deaths = 0; deaths < kMostDeaths && next_intra_node_trial(survey); ++deaths)
    dies(survey, limit, [&](const Announce& announce) { try_intra_node(next, announce); });
}

}  // namespace

void inquire(Survey& survey, Depth depth, std::chrono::seconds limit) {
  Answers& answers = survey.answers;
  dies(survey, limit, [&](const Announce& announce) {
    announce("loading skua's plugins");
    answers.ucx = load_plugins();
  });
  for (const host::GpuFamily* family : md::gpu_families()) {
    if (!answers.ucx) break;
    dies(survey, limit, [&](const Announce& announce) { ask_driver(answers, family->name, announce); });
  }
  ask_system_calls(answers, limit);
  if (!survey.ports.empty()) {
    dies(survey, limit, [&](const Announce& announce) {
      announce("asking the NICs' drivers");
      answers.verbs = ask_verbs();
    });
  }

  std::vector<GpuEntry> gpus = survey.gpus();
  std::erase_if(gpus, [](const GpuEntry& gpu) { return !gpu.index; });
  if (depth >= Depth::registration && answers.verbs && !gpus.empty()) try_pairs(survey, gpus, depth, limit);
  if (depth < Depth::transfer) return;
  measure_staging(survey, gpus, limit);
  try_gpu_pairs(survey, limit);
}

}  // namespace skua::info
