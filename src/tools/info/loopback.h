#pragma once

#include <memory>
#include <string>

#include "base/verbs/loopback.h"
#include "tools/info/answers.h"

namespace skua::info {

using verbs::Loopback;

VerbsAnswer ask_verbs();
Result<std::unique_ptr<Loopback>> open_loopback(const std::string& nic);

}  // namespace skua::info
