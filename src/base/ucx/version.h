#pragma once

#include <string>

#include "base/result.h"
#include "base/ucx/instance.h"

// The UCX that this copy of skua is bound to. One build serves several versions, whichever headers it had.
namespace skua::ucx {

const Result<Instance>& bound_instance();

// "1.22.0"
const Result<std::string>& running_version();

// Whether that is UCX 1.`minor` or later.
bool runs_since(int minor);

}  // namespace skua::ucx

// An address in that UCX's libuct, for the loader.
extern "C" const void* skua_core_libuct() noexcept;
