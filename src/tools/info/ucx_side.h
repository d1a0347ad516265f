#pragma once

#include <string_view>

#include "tools/info/answers.h"

namespace skua::info {

// Loads skua's plugins from where UCX would, or else from beside this program, and says how that went.
UcxAnswer load_plugins();

// The GPUs of a vendor whose plugin is loaded; null if it has none.
md::Runtime* runtime_named(std::string_view vendor);

}  // namespace skua::info
