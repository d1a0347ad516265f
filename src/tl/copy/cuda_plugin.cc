#include "md/cuda/vendor.h"
#include "tl/copy/plugin.h"

extern "C" ucs_status_t ucs_module_global_init() {
  return skua::tl::copy::load<skua::md::cuda::kVendor>("skua_cuda");
}
