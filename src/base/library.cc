#include "base/library.h"

namespace skua {

Result<Library> Library::open(const char* name) {
  void* handle = find_loaded(name);
  if (handle == nullptr) handle = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (handle == nullptr) return fail(UCS_ERR_NO_DEVICE, "{}", dlerror());
  return Library(handle);
}

}  // namespace skua
