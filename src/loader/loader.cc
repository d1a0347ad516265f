#include "loader/loader.h"

#include <dlfcn.h>
#include <ucs/debug/log_def.h>

#include <algorithm>
#include <filesystem>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "base/library.h"
#include "loader/rebind.h"

namespace skua::loader {
namespace {

constexpr const char* kCore = "libskuacore.so.0";
constexpr const char* kInit = "ucs_module_global_init";

// Made absolute at once, since the program may change its working directory.
const std::string& own_folder() {
  static const auto& folder = *new std::string([] {
    std::error_code ignored;
    const std::string file = ucx::file_at(reinterpret_cast<void*>(&own_folder));
    return std::filesystem::absolute(file, ignored).parent_path().string();
  }());
  return folder;
}

// A packager may ship the plugins apart.
std::set<std::string> installed_plugins() {
  constexpr std::string_view kStart = "libuct_skua";
  constexpr std::string_view kEnd = ".so.0";
  std::set<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(own_folder(), ignored)) {
    const std::string file = entry.path().filename();
    if (file.starts_with(kStart) && file.ends_with(kEnd))
      names.insert(file.substr(kStart.size(), file.size() - kStart.size() - kEnd.size()));
  }
  return names;
}

Result<void*> open_file(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) return fail(UCS_ERR_NO_ELEM, "{}", dlerror());
  return library;
}

Result<ucx::Instance> ucx_of_core(void* core) {
  const auto libuct = reinterpret_cast<const void* (*)()>(dlsym(core, "skua_core_libuct"));
  if (libuct == nullptr) return fail(UCS_ERR_UNSUPPORTED, "{} is of another release", kCore);
  return ucx::Instance::used_by(libuct());
}

// skua's libraries in one UCX. They keep their state in statics, so each UCX needs its own.
class Binding {
 public:
  explicit Binding(ucx::Instance ucx) : ucx_(std::move(ucx)) {}

  const ucx::Instance& ucx() const { return ucx_; }

  // libskua_NAME, initialised.
  const Result<void*>& library(const std::string& name) {
    const auto found = libraries_.find(name);
    return found != libraries_.end() ? found->second : libraries_.emplace(name, start(name)).first->second;
  }

  void warn_once(const Error& error) {
    const auto dispatch = reinterpret_cast<decltype(&ucs_log_dispatch)>(ucx_.symbol("ucs_log_dispatch"));
    // In every version, the options begin with the log's.
    auto* log = static_cast<ucs_log_component_config_t*>(ucx_.symbol("ucs_global_opts"));
    if (dispatch == nullptr || log == nullptr || log->log_level < UCS_LOG_LEVEL_WARN) return;
    if (warnings_.insert(error.message).second)
      dispatch("skua", 0, "", UCS_LOG_LEVEL_WARN, log, "skua: %s", error.message.c_str());
  }

 private:
  // Whether the dynamic linker, left to itself, would join a library of ours to this UCX and its core.
  bool linker_finds_them() const {
    for (const char* name : {"libuct.so.0", "libucs.so.0"}) {
      void* library = find_loaded(name);
      const bool ours = library != nullptr && ucx_.is_behind(library);
      if (library != nullptr) dlclose(library);
      if (!ours) return false;
    }
    const bool another_is_global =
        dlsym(RTLD_DEFAULT, "ucs_load_modules") != nullptr && !ucx_.is_behind(RTLD_DEFAULT);
    return !another_is_global && !core_is_rebound_ && find_loaded(kCore) == (core_ ? **core_ : nullptr);
  }

  Result<void*> open_core() {
    const auto version = ucx_.version();
    SKUA_TRY(version);
    SKUA_TRY(ucx::check_version(*version));
    // skua's own programs are linked to it.
    if (void* core = find_loaded(kCore)) {
      if (const auto user = ucx_of_core(core); user && *user == ucx_) return core;
    }
    core_is_rebound_ = !linker_finds_them();
    const std::string path = own_folder() + '/' + kCore;
    return core_is_rebound_ ? open_rebound(path, ucx_, nullptr) : open_file(path);
  }

  Result<void*> start(const std::string& name) {
    if (!core_) core_ = open_core();
    SKUA_TRY(*core_);
    const std::string path = fmt::format("{}/libskua_{}.so.0", own_folder(), name);
    auto library = linker_finds_them() ? open_file(path) : open_rebound(path, ucx_, **core_);
    SKUA_TRY(library);
    const auto initialise = reinterpret_cast<ucs_status_t (*)()>(dlsym(*library, kInit));
    if (initialise != nullptr && initialise() != UCS_OK)
      return fail(UCS_ERR_NO_ELEM, "{} did not start", path);
    return library;
  }

  ucx::Instance ucx_;
  std::optional<Result<void*>> core_;
  bool core_is_rebound_ = false;
  std::map<std::string, Result<void*>> libraries_;
  std::set<std::string> warnings_;
};

struct Bindings {
  std::recursive_mutex mutex;
  std::list<Binding> all;

  Binding& of(const ucx::Instance& ucx) {
    const auto found = std::ranges::find(all, ucx, &Binding::ucx);
    return found != all.end() ? *found : all.emplace_back(ucx);
  }
};

Bindings& bindings() {
  static auto& instance = *new Bindings;  // UCX may call us while the process exits
  return instance;
}

bool load_all(const ucx::Instance& ucx) {
  Binding& binding = bindings().of(ucx);
  const std::set<std::string> names = installed_plugins();
  bool all = !names.empty();
  if (!all) binding.warn_once(fail(UCS_ERR_NO_ELEM, "found no plugin in {}", own_folder()));
  for (const std::string& name : names) {
    const Result<> done = load_module(fmt::format("{}/libuct_skua{}.so.0", own_folder(), name), name, ucx);
    if (!done) binding.warn_once(done.error());
    all = all && done;
  }
  return all;
}

// Nothing can be logged where memory has run out.
template <class Body>
void locked(Body body) noexcept {
  try {
    const std::lock_guard lock(bindings().mutex);
    body();
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace

Result<> load_module(const std::string& module, const std::string& name, const ucx::Instance& ucx) {
  const auto opened = open_file(module);
  SKUA_TRY(opened);
  if (dlsym(*opened, kInit) == nullptr) return fail(UCS_ERR_NO_ELEM, "{} is no UCX module", module);
  const std::lock_guard lock(bindings().mutex);
  SKUA_TRY(bindings().of(ucx).library(name));
  return {};
}

}  // namespace skua::loader

void skua_loader_load_one(const char* name, const void* caller) noexcept {
  using namespace skua;
  loader::locked([&] {
    // A caller with no UCX of its own, such as Python's ctypes, means whichever is there.
    const auto own = ucx::Instance::used_by(caller);
    for (const ucx::Instance& ucx : own ? std::vector{*own} : ucx::Instance::all()) {
      loader::Binding& binding = loader::bindings().of(ucx);
      if (const auto& library = binding.library(name); !library) binding.warn_once(library.error());
    }
  });
}

void skua_loader_load_all(const void* caller) noexcept {
  using namespace skua;
  loader::locked([&] {
    const auto own = ucx::Instance::used_by(caller);
    for (const ucx::Instance& ucx : own ? std::vector{*own} : ucx::Instance::all()) loader::load_all(ucx);
  });
}

void* skua_loader_find_api(const char* name) noexcept {
  using namespace skua;
  void* function = nullptr;
  loader::locked([&] {
    std::vector<ucx::Instance> instances = ucx::Instance::all();
    if (instances.empty() && loader::open_file(loader::own_folder() + '/' + loader::kCore))
      instances = ucx::Instance::all();
    for (const ucx::Instance& ucx : instances) {
      if (function != nullptr || !loader::load_all(ucx)) continue;
      loader::Binding& binding = loader::bindings().of(ucx);
      const auto& api = binding.library("api");
      if (api) function = dlsym(*api, name);
      if (!api) binding.warn_once(api.error());
    }
  });
  return function;
}
