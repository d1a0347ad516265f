#include "base/ucx/version.h"

#include <dlfcn.h>
#include <uct/api/uct.h>
#include <uct/api/version.h>

#include "base/library.h"

namespace skua::ucx {
namespace {

std::string_view up_to_minor(std::string_view version) {
  return version.substr(0, version.find('.', version.find('.') + 1));
}

}  // namespace

std::string_view built_version() { return UCT_VERNO_STRING; }

// libuct does not tell its version, so ask the libucp that was installed with it.
Result<std::string> running_version() {
  Dl_info uct{};
  if (dladdr(reinterpret_cast<void*>(&uct_md_open), &uct) == 0 || uct.dli_fname == nullptr) {
    return fail(UCS_ERR_UNSUPPORTED, "cannot tell where libuct lies, and so which UCX this is");
  }
  const std::string path = uct.dli_fname;
  const auto ucp = Library::open((path.substr(0, path.rfind('/') + 1) + "libucp.so.0").c_str());
  const char* (*version)() = nullptr;
  if (!ucp || !ucp->find("ucp_get_version_string", version)) {
    return fail(UCS_ERR_UNSUPPORTED, "cannot tell which UCX this is: no usable libucp.so.0 beside {}", path);
  }
  return std::string(version());
}

Result<> check_version(std::string_view running) {
  if (up_to_minor(running) == up_to_minor(built_version())) return {};
  return fail(UCS_ERR_UNSUPPORTED,
              "this build is for UCX {}, but the process runs UCX {}, so skua stays off. Build it against "
              "that UCX (configure --with-ucx=DIR); 1.18, 1.19, 1.20 and 1.22 are supported",
              up_to_minor(built_version()), running);
}

}  // namespace skua::ucx
