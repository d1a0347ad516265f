#pragma once

#include <dlfcn.h>

#include "base/result.h"

namespace skua {

// The loaded library of that name or path, or null. Once a relocation is hooked, UCX replaces dlopen with one
// that searches the caller's folders first, and so finds a second copy. It leaves dlmopen alone.
inline void* find_loaded(const char* name) { return dlmopen(LM_ID_BASE, name, RTLD_LAZY | RTLD_NOLOAD); }

// A library opened at run time. It is never closed: drivers leave threads and exit handlers behind.
class Library {
 public:
  static Result<Library> open(const char* name);

  // Sets `function` to the symbol, or to null where the library lacks it.
  template <class Function>
  bool find(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    return function != nullptr;
  }

 private:
  explicit Library(void* handle) : handle_(handle) {}

  void* handle_;
};

}  // namespace skua
