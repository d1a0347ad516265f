#include "tools/info/ucx_side.h"

#include <dlfcn.h>
#include <ucs/config/parser.h>
#include <unistd.h>

#include <climits>
#include <cstddef>

#include "base/ucx/version.h"
#include "loader/loader.h"
#include "md/gpu/vendors.h"
#include "md/route/decision.h"

namespace skua::info {
namespace {

constexpr std::size_t kSettingCount = 7;

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

// Through UCX's parser, so that its configuration files count too.
std::vector<std::string> read_ucx_settings(UcxAnswer& answer) {
  char* values[kSettingCount] = {};
  const auto text = [](const char* name, const char* usual, std::size_t index) {
    return ucs_config_field_t{name, usual, "", index * sizeof(char*), UCS_CONFIG_TYPE_STRING};
  };
  ucs_config_field_t table[] = {text("TLS", "all", 0),         text("NET_DEVICES", "all", 1),
                                text("MODULES", "all", 2),     text("PLUGIN_PATH", "", 3),
                                text("MODULE_DIR", "", 4),     text("SHM_DEVICES", "all", 5),
                                text("ACC_DEVICES", "all", 6), {}};
  ucs_config_global_list_entry_t entry{};
  entry.name = "skua_info";
  entry.table = table;
  entry.size = sizeof values;
  if (ucs_config_parser_fill_opts(values, &entry, UCS_DEFAULT_ENV_PREFIX, 0) != UCS_OK) return {};
  answer.transports = values[0];
  answer.net_devices = values[1];
  answer.modules = values[2];
  answer.shm_devices = values[5];
  answer.acc_devices = values[6];

  std::vector<std::string> folders;
  char* rest = values[3];
  while (const char* folder = strsep(&rest, ":")) folders.emplace_back(folder);
  if (Dl_info ucs{}; dladdr(reinterpret_cast<void*>(&ucs_config_parser_fill_opts), &ucs) != 0)
    folders.push_back(folder_of(ucs.dli_fname) + "/ucx");
  folders.emplace_back(values[4]);
  ucs_config_parser_release_opts(values, table);
  std::erase(folders, "");
  return folders;
}

// Where the core library was found, which is ../lib/skua from this program unless the user chose another.
std::string own_folder() {
  Dl_info core{};
  char path[PATH_MAX];
  const bool found = dladdr(reinterpret_cast<void*>(&md::add_vendor), &core) != 0 &&
                     realpath(folder_of(core.dli_fname).c_str(), path) != nullptr;
  return found ? path : ".";
}

PluginAnswer load_plugin(const std::string& name, const std::vector<std::string>& folders, bool start) {
  PluginAnswer answer{name, "", "", false};
  for (const std::string& folder : folders) {
    const std::string path = fmt::format("{}/libuct_skua{}.so.0", folder, name);
    if (access(path.c_str(), F_OK) != 0) continue;
    answer.path = path;
    answer.on_ucx_path = &folder != &folders.back();
    break;
  }
  if (answer.path.empty() || !start) return answer;
  // libskua, preloaded by skua_run, serves where UCX searches no folders.
  if (!searches_folders(*ucx::running_version())) answer.on_ucx_path = false;
  if (dlopen(answer.path.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) answer.on_ucx_path = true;

  if (const Result<> loaded = loader::load_module(answer.path, name, *ucx::bound_instance()); !loaded)
    answer.error = loaded.error().message;
  return answer;
}

}  // namespace

UcxAnswer load_plugins() {
  UcxAnswer answer;
  const auto& running = ucx::running_version();
  if (running) answer.version = *running;
  if (const Result<> fits = running ? ucx::check_version(*running) : running.error(); !fits)
    answer.version_error = fits.error().message;

  std::vector<std::string> folders = read_ucx_settings(answer);
  folders.push_back(own_folder());
  for (const std::string& name : md::plugin_names())
    answer.plugins.push_back(load_plugin(name, folders, answer.version_error.empty()));
  return answer;
}

md::Runtime* runtime_named(std::string_view vendor) {
  for (const md::Vendor* added : md::vendors()) {
    if (vendor != added->name) continue;
    if (const auto& runtime = md::runtime_of(*added)) return *runtime;
  }
  return nullptr;
}

}  // namespace skua::info
