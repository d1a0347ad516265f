#pragma once

#include <optional>
#include <string>
#include <vector>

#include "md/route/decision.h"

// Which routes two GPUs of one host can take, as pure functions of facts. skua_shm takes the first that
// works, and stages all the same while that is faster.
namespace skua::md {

struct IntraNodeFacts {
  bool one_vendor = true;
  std::optional<std::string> peer_access_error;  // empty text for none; no value where nobody asked
};

// The allowed routes in their order, then those that the settings leave out.
std::vector<Verdict> judge_intra_node(const Settings& settings, const IntraNodeFacts& facts,
                                      const MemoryClass& memory);

}  // namespace skua::md
