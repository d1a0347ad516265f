#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace skua::ucx {

// The version of the UCX that skua was built for: "1.22.0".
std::string_view built_version();

// The version of the UCX in this process.
Result<std::string> running_version();

// The private ABI changes between minor versions. The error says what to do.
Result<> check_version(std::string_view running);

}  // namespace skua::ucx
