#pragma once

#include "base/ucx/abi.h"

// Translates between the newest UCX's ABI, in which skua is written, and that of the UCX which runs.
namespace skua::ucx {

// `newest` in the running UCX's layout, without the operations that it lacks. There is one such table in
// skua, and the result lives for ever.
const abi::InternalOperations* in_running_layout(const abi::InternalOperations& newest);

// UCS_MEMORY_TYPE_UNKNOWN follows the last type, so its number depends on the version.
ucs_memory_type_t to_running(ucs_memory_type_t type);
ucs_memory_type_t from_running(ucs_memory_type_t type);

}  // namespace skua::ucx
