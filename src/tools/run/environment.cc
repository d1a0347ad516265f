#include "tools/run/environment.h"

#include <algorithm>
#include <array>
#include <string_view>

namespace skua::run {
namespace {

struct Default {
  const char* name;
  const char* value;
  std::array<const char*, 3> synonyms{};
};

constexpr Default kMpiDefaults[] = {
    {"OMPI_MCA_pml", "ucx"},
    // As in Open MPI 5: small non-blocking GPU messages then share their copies.
    {"OMPI_MCA_pml_ucx_multi_send_nb", "1"},
    // Only ucx takes a window on GPU memory. sm keeps those that Open MPI allocates within a node.
    {"OMPI_MCA_osc", "ucx,sm"},
    // Open MPI otherwise takes UCX only for the transports and drivers on its own lists.
    {"OMPI_MCA_opal_common_ucx_tls", "any", {"OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"}},
    {"OMPI_MCA_opal_common_ucx_devices", "any", {"OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices"}},
    {"MPIR_CVAR_CH4_NETMOD", "ucx", {"MPICH_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD"}},
};

// MPICH otherwise bypasses UCX within a node.
constexpr Default kNoMpichShm{
    "MPIR_CVAR_NOLOCAL", "1", {"MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"}};
// Above sm's 100.
constexpr Default kUcxWindows{"OMPI_MCA_osc_ucx_priority", "101"};

constexpr const char* kHarvested = "PMIX_MCA_pmdl_ompi_include_envars";
constexpr const char* kHarvestedByDefault = "OMPI_*,OPAL_*";
constexpr const char* kEnvList = "OMPI_MCA_mca_base_env_list";

std::string value_of(const Environment& environment, const std::string& name, const char* otherwise = "") {
  const auto found = environment.find(name);
  return found != environment.end() && !found->second.empty() ? found->second : otherwise;
}

// The first of `separators` joins, and any of them divides.
std::string with_item(const std::string& list, const std::string& item, std::string_view separators) {
  for (std::size_t start = 0; start < list.size();) {
    const std::size_t end = std::min(list.find_first_of(separators, start), list.size());
    const std::string_view entry(list.data() + start, end - start);
    if (entry == item || entry.starts_with(item + '=')) return list;
    start = end + 1;
  }
  return list.empty() ? item : list + separators.front() + item;
}

void add_loading(const Environment& current, const Installation& installation, Environment& settings) {
  const std::string modules = installation.library_folder + "/skua";
  if (!installation.ucx_scans_folders) {
    settings["LD_PRELOAD"] =
        with_item(value_of(current, "LD_PRELOAD"), installation.library_folder + "/libskua.so.0", ": ");
  }
  if (value_of(current, "UCX_MODULE_DIR", modules.c_str()) == modules) {
    settings["UCX_MODULE_DIR"] = modules;
  } else if (installation.ucx_scans_folders) {
    settings["UCX_PLUGIN_PATH"] = with_item(value_of(current, "UCX_PLUGIN_PATH"), modules, ":");
  }
}

void add_default(const Environment& current, const Default& setting, Environment& settings) {
  const auto is_set = [&](const char* name) { return name != nullptr && current.contains(name); };
  if (std::none_of(setting.synonyms.begin(), setting.synonyms.end(), is_set)) {
    settings[setting.name] = is_set(setting.name) ? current.at(setting.name) : setting.value;
  }
}

std::string trimmed(const std::string& text) {
  constexpr const char* kBlanks = " \t\r";
  const std::size_t first = text.find_first_not_of(kBlanks);
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(kBlanks) + 1 - first);
}

}  // namespace

void parse_ucx_conf(std::istream& file, Environment& configured) {
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("\xef\xbb\xbf")) line.erase(0, 3);  // UCX skips a byte-order mark too
    line = line.substr(0, line.find(" ;"));
    const std::size_t equals = line.find_first_of("=:");
    if (equals == std::string::npos) continue;
    const std::string name = trimmed(line.substr(0, equals));
    if (name.starts_with("UCX_")) configured[name] = trimmed(line.substr(equals + 1));
  }
}

Environment job_settings(const Environment& current, const Environment& configured,
                         const Installation& installation, Choices choices) {
  Environment given = current;
  given.insert(configured.begin(), configured.end());
  Environment settings;
  add_loading(given, installation, settings);
  // The plugins change the defaults of each node, so that UCX's own settings outrank them from any source.
  add_default(given, {"UCX_SKUA_RUN", "y"}, settings);

  // UCP drops the errors of the endpoints that it flushes for a worker.
  add_default(given, {"UCX_FLUSH_WORKER_EPS", "n"}, settings);

  for (const Default& setting : kMpiDefaults) add_default(current, setting, settings);
  if (!choices.mpich_shm) add_default(current, kNoMpichShm, settings);
  if (choices.ucx_windows) add_default(current, kUcxWindows, settings);

  // Open MPI 5 sends remote ranks what matches these patterns. Hydra and srun send everything.
  std::string harvested = with_item(value_of(current, kHarvested, kHarvestedByDefault), "UCX_*", ",");
  if (settings.contains("LD_PRELOAD")) harvested = with_item(harvested, "LD_PRELOAD", ",");
  settings[kHarvested] = harvested;
  return settings;
}

void forward_through_orterun(const Environment& current, Environment& settings,
                             std::vector<std::string>& command) {
  Environment all = settings;
  all.insert(current.begin(), current.end());
  std::vector<std::string> names;
  for (const auto& [name, value] : all) {
    if (name.starts_with("UCX_") || (name == "LD_PRELOAD" && settings.contains(name))) names.push_back(name);
  }

  const auto flag = std::find(command.begin(), command.end(), "mca_base_env_list");
  const bool in_command = flag != command.end() && flag + 1 != command.end();
  if (in_command || current.contains(kEnvList)) {
    std::string& list = in_command ? flag[1] : settings[kEnvList] = current.at(kEnvList);
    const std::string separator = value_of(current, std::string(kEnvList) + "_delimiter", ";");
    for (const std::string& name : names) list = with_item(list, name, separator);
    return;
  }

  // Before the user's own -x, which then win; and again for each program of a mixed job.
  std::vector<std::string> extended;
  for (const std::string& word : command) {
    extended.push_back(word);
    if (extended.size() != 1 && word != ":") continue;
    for (const std::string& name : names) extended.insert(extended.end(), {"-x", name});
  }
  command = extended;
}

}  // namespace skua::run
