#pragma once

#include "md/gpu/runtime.h"

namespace skua::md::rocm {

extern const Vendor kVendor;

}  // namespace skua::md::rocm
