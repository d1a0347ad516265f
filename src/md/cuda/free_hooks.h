#pragma once

#include "md/cuda/driver.h"

namespace skua::md::cuda {

// Runtime::hook_frees
void hook_frees(const Driver& driver);

}  // namespace skua::md::cuda
