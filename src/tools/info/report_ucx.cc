#include <algorithm>

#include "tools/info/report.h"

namespace skua::info {
namespace {

using md::Reason;

using Kind = UcxList::Kind;

// The transport that is meant by a name from ucx_info's "Memory domain" lines, or by a module's.
std::optional<std::string> transport_meant_by(const std::string& word) {
  if (word.ends_with("_cpy")) return word.substr(0, word.size() - 3) + "copy";
  for (const std::string& plugin : md::plugin_names()) {
    if (word == "skua" + plugin) return "skua_" + plugin;
  }
  return std::nullopt;
}

bool has_gpu_of(const Survey& survey, const std::string& vendor) {
  return std::ranges::count(survey.gpus(), vendor, &GpuEntry::vendor) != 0;
}

std::optional<Reason> judge_plugin(const Survey& survey, const PluginAnswer& plugin) {
  const bool needed = plugin.name == "rc" ? !survey.ports.empty() : has_gpu_of(survey, plugin.name);
  if (!plugin.error.empty()) {
    return (needed ? md::cannot : md::warning)(
        "plugin-failed", fmt::format("skua_{} does not load: {}", plugin.name, plugin.error),
        fmt::format("ldd -r {} shows what is missing; else install skua again", plugin.path));
  }
  if (!needed) return std::nullopt;
  if (plugin.path.empty()) {
    return md::cannot("plugin-missing", fmt::format("libuct_skua{}.so.0 is not installed", plugin.name),
                      fmt::format("build skua with --with-{}", plugin.name == "rc" ? "verbs" : plugin.name));
  }
  const UcxList modules = survey.ucx_list("UCX_MODULES", &UcxAnswer::modules, Kind::modules);
  const std::string name = "skua" + plugin.name;
  if (modules.allows(name)) return std::nullopt;
  return md::chosen("plugin-disabled", modules.explain(name), modules.fix(name));
}

std::optional<Reason> judge_search_path(const UcxAnswer& ucx) {
  const auto installed =
      std::ranges::find_if(ucx.plugins, [](const auto& plugin) { return !plugin.path.empty(); });
  if (installed == ucx.plugins.end()) return std::nullopt;
  const bool scans = searches_folders(ucx.version);
  if (std::ranges::any_of(ucx.plugins, &PluginAnswer::on_ucx_path)) return std::nullopt;
  const std::string folder = installed->path.substr(0, installed->path.rfind('/'));
  return md::warning("plugins-not-on-path", "UCX by itself does not find skua's plugins in this environment",
                     scans ? fmt::format("export UCX_MODULE_DIR={}, or start jobs with skua_run", folder)
                           : "start jobs with skua_run, or link them with -lskua");
}

void judge_copy_transport(const Survey& survey, const UcxList& transports, const md::RouteRules& rules,
                          std::vector<Reason>& problems) {
  const std::string vendor = rules.family.name;
  const std::string own = "skua_" + vendor;
  const UcxList devices = survey.ucx_list("UCX_ACC_DEVICES", &UcxAnswer::acc_devices, Kind::devices);
  if (!devices.allows(rules.copy_device)) {
    problems.push_back(md::cannot(
        "copy-device-not-selected",
        fmt::format("{}, the device of {}, so GPU buffers crash", devices.explain(rules.copy_device), own),
        "unset UCX_ACC_DEVICES"));
  }
  if (transports.allows(own)) return;
  // Stock UCX's copy transport serves too, where that UCX has it. The vendor's name is an alias that holds
  // it.
  const bool by_name = transports.allows(vendor + "_copy");
  const bool by_alias = transports.allows(vendor);
  const bool stock = transports.is_negated() ? by_name && by_alias : by_name || by_alias;
  problems.push_back((stock ? md::warning : md::cannot)(
      "tls-lacks-copy",
      fmt::format("{}, the copy transport, so GPU buffers crash{}", transports.explain(own),
                  stock ? fmt::format(" unless this UCX has {}_copy", vendor) : ""),
      transports.fix(own)));
}

void judge_transports(const Survey& survey, const std::string& text, std::vector<Reason>& problems) {
  const UcxList transports = survey.ucx_list("UCX_TLS", &UcxAnswer::transports, Kind::transports);
  for (const std::string& word : transports.words()) {
    const auto meant = transport_meant_by(word);
    if (!meant) continue;
    std::string mended = text;
    mended.replace(mended.find(word), word.size(), *meant);
    problems.push_back(md::warning(
        "tls-names-domain",
        fmt::format("UCX_TLS holds {}, the name of a memory domain or module; its transport is {}", word,
                    *meant),
        fmt::format("export UCX_TLS='{}'", mended)));
  }
  for (const md::RouteRules* rules : md::vendor_table()) {
    if (has_gpu_of(survey, rules->family.name)) judge_copy_transport(survey, transports, *rules, problems);
  }
  if (!survey.ports.empty() && !transports.allows("skua_rc")) {
    problems.push_back(md::chosen("tls-lacks-rc", transports.explain("skua_rc") + ", whose routes these are",
                                  transports.fix("skua_rc")));
  }
}

void judge_lists(const Survey& survey, std::vector<Reason>& problems) {
  for (const UcxList& list : {survey.ucx_list("UCX_TLS", &UcxAnswer::transports, Kind::transports),
                              survey.ucx_list("UCX_NET_DEVICES", &UcxAnswer::net_devices, Kind::devices),
                              survey.ucx_list("UCX_SHM_DEVICES", &UcxAnswer::shm_devices, Kind::devices),
                              survey.ucx_list("UCX_ACC_DEVICES", &UcxAnswer::acc_devices, Kind::devices)}) {
    if (list.is_valid()) continue;
    problems.push_back(md::cannot("list-invalid",
                                  fmt::format("UCX refuses {}, and does not start", list.assignment()),
                                  "give either all or names"));
  }
}

}  // namespace

std::vector<Reason> judge_ucx(const Survey& survey) {
  std::vector<Reason> problems;
  if (!survey.answers.ucx) return problems;
  const UcxAnswer& ucx = *survey.answers.ucx;
  if (!ucx.version_error.empty()) {
    problems.push_back(md::cannot("ucx-version", ucx.version_error,
                                  "put one of those first in LD_LIBRARY_PATH, or upgrade skua"));
  } else if (const auto lost = judge_search_path(ucx)) {
    problems.push_back(*lost);
  }
  for (const PluginAnswer& plugin : ucx.plugins) {
    if (const auto problem = judge_plugin(survey, plugin)) problems.push_back(*problem);
  }
  judge_lists(survey, problems);
  judge_transports(survey, ucx.transports, problems);
  return problems;
}

}  // namespace skua::info
