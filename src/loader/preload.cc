#include "loader/preload.h"

#include <dlfcn.h>
#include <link.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr const char* kInLibuct = "uct_component_register";

char loader_path[PATH_MAX];

link_map* object_at(const void* address) {
  Dl_info place{};
  link_map* object = nullptr;
  if (address != nullptr) dladdr1(address, &place, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  return object;
}

void* symbol_from(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* symbol = dlsym(handle, name);
  dlclose(handle);
  return symbol;
}

// At once, since the program may change its working directory.
[[gnu::constructor]] void find_loader() {
  char own[PATH_MAX];
  if (realpath(object_at(loader_path)->l_name, own) == nullptr) return;
  const int folder = std::strrchr(own, '/') - own;
  std::snprintf(loader_path, sizeof loader_path, "%.*s/libskualoader.so.0", folder, own);
}

template <class Function>
Function* from_loader(const char* name) {
  void* loader = dlopen(loader_path, RTLD_NOW | RTLD_LOCAL);
  return loader != nullptr ? reinterpret_cast<Function*>(dlsym(loader, name)) : nullptr;
}

// UCX would keep the cause to its debug log. `user` is linked to that UCX.
void tell_why_loader_fails(const link_map* user) {
  static bool told = false;
  const char* error = dlerror();
  char cause[2 * PATH_MAX];
  std::snprintf(cause, sizeof cause, "%s", error != nullptr ? error : loader_path);
  if (user == nullptr) user = object_at(dlsym(RTLD_DEFAULT, kInLibuct));
  if (user == nullptr) return;
  const auto dispatch =
      reinterpret_cast<decltype(&ucs_log_dispatch)>(symbol_from(user->l_name, "ucs_log_dispatch"));
  auto* log = static_cast<ucs_log_component_config_t*>(symbol_from(user->l_name, "ucs_global_opts"));
  if (dispatch == nullptr || log == nullptr || log->log_level < UCS_LOG_LEVEL_WARN) return;
  if (__atomic_test_and_set(&told, __ATOMIC_RELAXED)) return;
  const char* fix =
      std::strstr(cause, "libstdc++") != nullptr
          ? "Put the libstdc++.so.6 that skua was built with in LD_PRELOAD, or build skua with the "
            "program's compiler"
          : "Install skua again";
  dispatch("skua", 0, "", UCS_LOG_LEVEL_WARN, log, "skua: it does not load, and stays off: %s. %s", cause,
           fix);
}

// Into every UCX, if `libuct` is null.
void load_plugins(const link_map* libuct) {
  auto* load = from_loader<void(const void*)>("skua_loader_load_all");
  if (load != nullptr) return load(libuct != nullptr ? libuct->l_ld : nullptr);
  tell_why_loader_fails(libuct);
}

// The libuct that `caller` would have reached without us: one in the global scope if that was there first.
link_map* libuct_of(const void* caller) {
  const link_map* user = object_at(caller);
  link_map* own = user != nullptr ? object_at(symbol_from(user->l_name, kInLibuct)) : nullptr;
  link_map* global = object_at(symbol_from(nullptr, kInLibuct));
  for (const link_map* later = own; later != nullptr; later = later->l_next) {
    if (later == global) return own;
  }
  return global != nullptr ? global : own;
}

}  // namespace

// Before 1.22, UCX opens only its own modules. But whoever uses it asks for the components first.
ucs_status_t uct_query_components(uct_component_h** components_p, unsigned* num_components_p) {
  const link_map* libuct = libuct_of(__builtin_return_address(0));
  if (libuct == nullptr) return UCS_ERR_NO_ELEM;
  load_plugins(libuct);
  const auto query = reinterpret_cast<decltype(&uct_query_components)>(symbol_from(libuct->l_name, __func__));
  return query(components_p, num_components_p);
}

void skua_preload_start() {
  // Where libskua was opened with RTLD_LOCAL, a later UCX would not see the function above.
  dlopen(object_at(loader_path)->l_name, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
  const auto is_libuct = [](dl_phdr_info* library, std::size_t, void*) -> int {
    return std::strstr(library->dlpi_name, "libuct") != nullptr;
  };
  if (dlsym(RTLD_DEFAULT, kInLibuct) != nullptr || dl_iterate_phdr(is_libuct, nullptr) != 0)
    load_plugins(nullptr);
  dlerror();  // the program must not find ours
}

void skua_preload_load_one(const char* name, const void* caller) {
  auto* load = from_loader<void(const char*, const void*)>("skua_loader_load_one");
  if (load != nullptr) return load(name, caller);
  tell_why_loader_fails(object_at(caller));
}

void* skua_preload_find_api(const char* name) {
  auto* find = from_loader<void*(const char*)>("skua_loader_find_api");
  return find != nullptr ? find(name) : nullptr;
}
