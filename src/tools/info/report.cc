#include "tools/info/report.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace skua::info {
namespace {

using md::Reason;
using Outcome = Trial::Outcome;

constexpr std::uint64_t kSmallBar = std::uint64_t{512} << 20;

// For a trial that shows that a job would take the route and suffer for it.
std::optional<Reason> judge_harm(const Settings& settings, const md::Pairing& pairing, const Trial& trial) {
  if (trial.route == Route::staged && (trial.outcome == Outcome::fault || trial.outcome == Outcome::died))
    return md::cannot("staging-failed", trial.detail, "UCX_LOG_LEVEL=diag skua_info --probe");
  if (trial.outcome == Outcome::died)
    return md::cannot("trial-died", trial.detail,
                      fix_by_leaving_out(settings, {trial.route}) + "; sudo dmesg | tail");
  if (trial.outcome == Outcome::left_vram)
    return md::cannot("buffer-left-vram", trial.detail, fix_by_leaving_out(settings, {trial.route}));
  if (trial.outcome != Outcome::fault) return std::nullopt;
  Reason fault = md::path_fault(pairing.gpu.place, pairing.nic.place);
  fault.text = fmt::format("over {}, {}: {}", name_of(trial.route), trial.detail, fault.text);
  return fault;
}

// A trial outranks the files. Returns false if a job would go on to the next route.
bool settle(const Survey& survey, const md::Pairing& pairing, const Trial* trial, md::Verdict& verdict,
            Pair& pair) {
  if (!verdict.worth_trying || trial == nullptr) return verdict.expected;
  if (trial->outcome == Outcome::refused) {
    const Error error{UCS_ERR_IO_ERROR, trial->detail, trial->system_error};
    verdict.reasons = {md::judge_refusal(verdict.route, pairing, survey.limits, error)};
    return false;
  }
  if (const auto harm = judge_harm(survey.settings, pairing, *trial)) {
    verdict.reasons.insert(verdict.reasons.begin(), *harm);
    pair.route.reset();
    return true;
  }
  if (trial->outcome != Outcome::verified && !trial->detail.empty())
    verdict.reasons.push_back(undecided(*trial));
  if (trial->outcome != Outcome::registered && trial->outcome != Outcome::verified) return verdict.expected;

  pair.confidence = trial->outcome == Outcome::verified ? Confidence::verified : Confidence::registered;
  const bool may_spill = verdict.route == Route::dmabuf && pairing.rules.dmabuf_needs_host_facts;
  if (may_spill && pair.confidence == Confidence::registered) return true;  // which settles nothing
  std::erase_if(verdict.reasons, [&](const Reason& reason) {
    return reason.kind != Reason::Kind::warning && reason != undecided(*trial);
  });
  if (may_spill && !trial->placement_checked) {
    verdict.reasons.push_back(md::unknown(
        "placement-unknown", "the bytes arrived, but sysfs does not show whether the buffer stayed in VRAM",
        "run skua_info --probe where the GPU's folder in /sys is visible"));
  }
  return true;
}

void add_warnings(const md::Pairing& pairing, Pair& pair) {
  add_reasons(pair.reasons, md::path_warnings(pairing.gpu.place, pairing.nic.place));
  if (pair.confidence == Confidence::verified)
    std::erase_if(pair.reasons, [](const Reason& reason) { return reason.code == "acs-unknown"; });
  if (const auto bar = pairing.gpu.bar_bytes; bar && *bar <= kSmallBar) {
    pair.reasons.push_back(
        md::warning("bar-small",
                    fmt::format("the GPU's BAR is {}; what does not fit is staged", host::format_bytes(*bar)),
                    "enable Resizable BAR and Above 4G Decoding in the firmware"));
  }
}

Pair judge_pair(const Survey& survey, const GpuEntry& gpu, const NicPort& port) {
  const md::Pairing pairing = survey.pairing(gpu, &port);
  Pair pair{gpu, port.name, std::nullopt};
  pair.distance = md::path_between(pairing.gpu.place, pairing.nic.place).distance;
  if (const auto unusable = judge_port(survey, port)) {
    pair.reasons = {*unusable};
    return pair;
  }

  bool settled = false;
  for (md::Verdict& verdict : md::judge_routes(survey.settings, pairing)) {
    if (!settled) {
      pair.route = verdict.route;
      settled = settle(survey, pairing, survey.trial(gpu, port.name, verdict.route), verdict, pair);
      if (!settled) pair.route.reset();
    } else if (pair.route != Route::staged) {
      break;
    } else if (verdict.expected) {
      verdict.reasons = {outranked(Route::staged, verdict.route)};
    }
    // Doubts about a route that is out anyway would only distract.
    if (pair.route != verdict.route && std::ranges::any_of(verdict.reasons, &Reason::excludes))
      std::erase_if(verdict.reasons, [](const Reason& reason) { return !reason.excludes(); });
    add_reasons(pair.reasons, verdict.reasons);
  }
  md::drop_futile_advice(pair.reasons);
  if (pair.zero_copy()) add_warnings(pairing, pair);
  return pair;
}

// Staging is also measured where no pair takes it.
void judge_other_staging(const Survey& survey, Report& report) {
  for (const GpuEntry& gpu : survey.gpus()) {
    for (const Trial* trial : survey.staging_trials(gpu)) {
      if (trial->detail.empty()) continue;
      const Reason reason =
          judge_harm(survey.settings, survey.pairing(gpu, nullptr), *trial).value_or(undecided(*trial));
      const auto has_it = [&](const Pair& pair) { return std::ranges::count(pair.reasons, reason) != 0; };
      if (std::ranges::none_of(report.pairs, has_it)) add_reasons(report.problems, {reason});
    }
  }
}

void judge_process(const Survey& survey, std::vector<Reason>& problems) {
  if (!survey.ports.empty() && !survey.limits.may_exceed_memlock) {
    if (auto memlock = md::judge_memlock(survey.limits, survey.settings.stage_bytes)) {
      // With room for the queues, zero-copy still works.
      if (!md::judge_memlock(survey.limits, 0)) memlock->kind = Reason::Kind::warning;
      problems.push_back(*memlock);
    }
  }
  if (!survey.answers.denied_calls.empty()) {
    problems.push_back(
        md::warning("system-calls-denied",
                    fmt::format("denied here: {}; skua works without them, stock cma does not",
                                fmt::join(survey.answers.denied_calls, ", ")),
                    "none for skua; for NUMA placement and cma: --cap-add SYS_NICE --cap-add SYS_PTRACE"));
  }
  for (const std::string& accident : survey.answers.accidents)
    problems.push_back(
        md::cannot("query-died", accident, "sudo dmesg | tail; if the host is only slow, raise --timeout"));
}

}  // namespace

void add_reasons(std::vector<Reason>& to, const std::vector<Reason>& reasons) {
  for (const Reason& reason : reasons) {
    if (std::ranges::count(to, reason) == 0) to.push_back(reason);
  }
}

std::string fix_by_leaving_out(const Settings& settings, const std::vector<Route>& routes) {
  std::vector<const char*> others;
  for (const Route other : settings.routes) {
    if (std::ranges::count(routes, other) == 0) others.push_back(name_of(other));
  }
  if (!settings.allows(Route::staged)) others.push_back(name_of(Route::staged));
  return fmt::format("export UCX_SKUA_ROUTES={}", fmt::join(others, ","));
}

Reason undecided(const Trial& trial) {
  return md::unknown("trial-undecided",
                     fmt::format("the trial of {} stopped early: {}", name_of(trial.route), trial.detail),
                     "remove that cause, then skua_info --probe");
}

Reason outranked(Route first, Route faster) {
  return md::chosen("route-outranked",
                    fmt::format("UCX_SKUA_ROUTES puts {} before {}", name_of(first), name_of(faster)),
                    "unset UCX_SKUA_ROUTES");
}

const char* name_of(Confidence confidence) {
  constexpr const char* names[] = {"inferred", "registered", "verified"};
  return names[static_cast<int>(confidence)];
}

std::optional<Reason> judge_port(const Survey& survey, const NicPort& port) {
  const std::string& state = port.port.state;
  if (!state.empty() && !state.starts_with("ACTIVE")) {
    return md::cannot("port-down", fmt::format("port {} is {}", port.name, state),
                      state == "INIT"
                          ? "sudo systemctl start opensm  # the fabric has no subnet manager"
                          : "check the cable; sudo ip link set NAME up  # `rdma link` shows the NAME");
  }
  if (const auto& verbs = survey.answers.verbs) {
    const NicAnswer* answer = survey.nic_answer(port.nic.name);
    const std::string unlisted = verbs->error.empty() ? "libibverbs does not list it" : verbs->error;
    if (const std::string error = answer != nullptr ? answer->error : unlisted; !error.empty()) {
      return md::cannot("nic-inaccessible", fmt::format("{} shows in sysfs, but {}", port.nic.name, error),
                        "install rdma-core with the NIC's provider; containers: --device /dev/infiniband");
    }
  }
  if (port.port.link_layer == "Ethernet" && port.port.has_gid == host::State::no) {
    return md::cannot("no-gid", fmt::format("the GID table of {} is empty", port.name),
                      "give its interface an IP address; containers: --network host, or a virtual function");
  }
  const UcxList devices = survey.ucx_list("UCX_NET_DEVICES", &UcxAnswer::net_devices, UcxList::Kind::devices);
  if (devices.allows(port.name)) return std::nullopt;
  return md::chosen("nic-not-selected", devices.explain(port.name), "unset UCX_NET_DEVICES");
}

Report judge(const Survey& survey) {
  Report report{{}, judge_gpu_pairs(survey), judge_ucx(survey)};
  if (survey.config_problem) report.problems.push_back(*survey.config_problem);
  add_reasons(report.problems, judge_gpus(survey));
  if (survey.ports.empty()) {
    report.problems.push_back(md::cannot(
        "no-nic",
        "no RDMA NIC shows in /sys/class/infiniband, so GPU buffers are staged on their way to other hosts",
        "none if the node has no such NIC; sudo modprobe mlx5_ib  # or bnxt_re, efa, irdma"));
  }
  judge_process(survey, report.problems);

  for (const GpuEntry& gpu : survey.gpus()) {
    for (const NicPort& port : survey.ports) report.pairs.push_back(judge_pair(survey, gpu, port));
  }
  judge_other_staging(survey, report);
  for (const NicPort& port : survey.ports) {
    const auto unusable = judge_port(survey, port);
    if (unusable && report.pairs.empty()) report.problems.push_back(*unusable);
  }
  return report;
}

std::optional<Confidence> zero_copy_confidence(const Report& report, const GpuEntry& gpu) {
  std::optional<Confidence> best;
  for (const Pair& pair : report.pairs) {
    if (pair.zero_copy() && pair.gpu.index == gpu.index &&
        pair.gpu.device.pci_address == gpu.device.pci_address)
      best = std::max(best.value_or(pair.confidence), pair.confidence);
  }
  return best;
}

std::vector<std::string> zero_copy_shortfalls(const Survey& survey, const Report& report) {
  std::vector<std::string> shortfalls;
  for (const Reason& problem : report.problems) {
    if (problem.kind == Reason::Kind::cannot)
      shortfalls.push_back(fmt::format("{} [{}]", problem.text, problem.code));
  }
  for (const GpuEntry& gpu : survey.gpus()) {
    if (!zero_copy_confidence(report, gpu))
      shortfalls.push_back(fmt::format("GPU {} has no zero-copy route", gpu.device.pci_address));
  }
  return shortfalls;
}

}  // namespace skua::info
