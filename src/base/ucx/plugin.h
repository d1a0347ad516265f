#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/setting_table.h"
#include "base/ucx/domain.h"

namespace skua::ucx {

// A UCT component with one transport of the same name.
struct Plugin {
  const char* name = nullptr;  // "skua_rc": at most 9 characters
  std::vector<std::string> (*domain_names)() = nullptr;
  // `texts` are for `settings->parse`, as InterfaceArguments::settings are.
  Result<std::unique_ptr<Domain>> (*open_domain)(const std::string& name, const Settings& shared,
                                                 const void* texts) = nullptr;

  // Null where the domain needs no keys. release_key gets each key that unpack_key made.
  Result<uct_rkey_t> (*unpack_key)(const void* packed) = nullptr;
  void (*release_key)(uct_rkey_t key) = nullptr;
  int (*compare_keys)(uct_rkey_t left, uct_rkey_t right) = nullptr;

  // The transport's own settings, UCX_<NAME>_*.
  const SettingFields* settings = nullptr;

  // Runs once, when the UCX has proved to be the right one and before it learns of the plugin.
  void (*prepare)() = nullptr;

  // For a further component of a transport: that transport's name.
  const char* transport = nullptr;
};

// The body of a plugin's ucs_module_global_init; calls after the first do nothing. The loader calls it,
// in a UCX that it has found to fit. `plugin` must live for ever.
ucs_status_t load(const Plugin& plugin) noexcept;

}  // namespace skua::ucx
