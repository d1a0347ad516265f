#pragma once

#include <string>

#include "base/result.h"
#include "base/ucx/instance.h"

namespace skua::loader {

// Opens a private copy of one of skua's libraries, bound to `ucx` and to `core`, which is null for the core
// itself. The result is a handle of dlopen.
//
// The dynamic linker finds a library by its name, lets the global scope come first, and maps a file only
// once. So the copy, in a memfd, names neither UCX nor the core, and has the address of each of their
// symbols in its symbol table. Unlike RTLD_DEEPBIND, this leaves malloc and the like to whoever wraps them.
Result<void*> open_rebound(const std::string& path, const ucx::Instance& ucx, void* core);

}  // namespace skua::loader
