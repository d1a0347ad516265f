#include "md/route/intra_node.h"

#include <algorithm>

namespace skua::md {
namespace {

std::optional<Reason> judge_access(const IntraNodeFacts& facts) {
  if (!facts.one_vendor) {
    return cannot("two-vendors", "GPUs of two vendors cannot map each other's memory",
                  "place ranks that exchange much on GPUs of one vendor");
  }
  if (!facts.peer_access_error) {
    return unknown("peer-access-unknown", "the driver has not said whether the GPUs have peer access",
                   "run skua_info on the host");
  }
  if (facts.peer_access_error->empty()) return std::nullopt;
  return cannot("no-peer-access", *facts.peer_access_error,
                "place ranks that exchange much on GPUs with peer access");
}

Verdict judge_route(Route route, const IntraNodeFacts& facts, const MemoryClass& memory) {
  Verdict verdict{route};
  if (route == Route::staged) return verdict;
  if (const auto reason = judge_access(facts)) verdict.reasons.push_back(*reason);
  const auto ruled_out = [&] { return std::ranges::any_of(verdict.reasons, &Reason::excludes); };
  if (route == Route::ipc && memory.sharing == Sharing::none && !ruled_out()) {
    verdict.reasons = {
        cannot("memory-not-shareable",
               fmt::format("the driver does not share {} memory between processes", memory.name),
               "for ipc, allocate plain device memory, or ask for a POSIX descriptor as the handle type")};
  }
  verdict.expected = verdict.worth_trying = !ruled_out();
  return verdict;
}

}  // namespace

std::vector<Verdict> judge_intra_node(const Settings& settings, const IntraNodeFacts& facts,
                                      const MemoryClass& memory) {
  std::vector<Verdict> verdicts;
  for (const Route route : settings.routes) {
    if (is_intra_node(route) || route == Route::staged) verdicts.push_back(judge_route(route, facts, memory));
  }
  for (const Route route : {Route::ipc, Route::relay, Route::staged}) {
    if (!settings.allows(route)) verdicts.push_back(left_out(judge_route(route, facts, memory)));
  }
  return verdicts;
}

}  // namespace skua::md
