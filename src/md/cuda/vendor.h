#pragma once

#include "md/gpu/runtime.h"

namespace skua::md::cuda {

extern const Vendor kVendor;

}  // namespace skua::md::cuda
