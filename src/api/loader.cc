#include "api/loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include <string>

#include "base/library.h"
#include "base/log.h"
#include "base/ucx/boundary.h"
#include "base/ucx/version.h"
#include "md/gpu/vendor_table.h"

namespace skua::api {
namespace {

// The plugins lie beside the core, wherever the dynamic linker has found that.
std::string plugin_folder() {
  Dl_info core{};
  dladdr(reinterpret_cast<void*>(&ucx::running_version), &core);
  const std::string path = core.dli_fname != nullptr ? core.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

// A packager may ship the plugins apart, so an absent one is no error.
Result<bool> load_plugin(const std::string& path) {
  if (access(path.c_str(), F_OK) != 0) return false;
  const auto library = Library::open(path.c_str());
  SKUA_TRY(library);
  ucs_status_t (*initialise)() = nullptr;
  if (!library->find("ucs_module_global_init", initialise) || initialise() != UCS_OK) {
    return fail(UCS_ERR_NO_ELEM, "{} did not initialise", path);
  }
  return true;
}

bool load_plugins() {
  const std::string folder = plugin_folder();
  bool any = false;
  bool all = true;
  for (const std::string& name : md::plugin_names()) {
    const Result<bool> loaded = load_plugin(fmt::format("{}libuct_skua{}.so.0", folder, name));
    if (!loaded) log::report(loaded.error(), log::Level::warn);
    all = all && loaded;
    any = any || (loaded && *loaded);
  }
  if (!any && all) log::warn("found no plugin in {}", folder);
  const auto& running = ucx::running_version();
  return any && all && running && ucx::check_version(*running);
}

[[gnu::constructor]] void load_with_library() { plugins_loaded(); }

}  // namespace

bool plugins_loaded() {
  static const bool loaded = ucx::guarded(load_plugins);
  return loaded;
}

}  // namespace skua::api
