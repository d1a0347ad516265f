#pragma once

#include "md/runtime.h"

namespace skua::md::cuda {

extern const Vendor kVendor;

}  // namespace skua::md::cuda
