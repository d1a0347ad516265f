#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "tools/info/answers.h"

namespace skua::info {

// Hands the answers so far to the parent, and says what comes next.
using Announce = std::function<void(const std::string& step)>;

// Runs `work` in a child process, so that a driver cannot take the report down with it. `answers` become
// what the child last announced or ended with. If a step crashes or outlasts `limit`, says so.
std::optional<std::string> in_child(Answers& answers, std::chrono::seconds limit,
                                    const std::function<void(const Announce&)>& work);

}  // namespace skua::info
