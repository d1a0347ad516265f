#include <fnmatch.h>

#include <algorithm>

#include "tools/info/report.h"

namespace skua::info {
namespace {

using md::Reason;

// Names that users copy from ucx_info's "Memory domain" lines, and the transports that they mean.
constexpr std::pair<std::string_view, std::string_view> kDomainNames[] = {
    {"cuda_cpy", "cuda_copy"}, {"rocm_cpy", "rocm_copy"}, {"ze_cpy", "ze_copy"},  {"skuacuda", "skua_cuda"},
    {"skuarocm", "skua_rocm"}, {"skuarc", "skua_rc"},     {"skuashm", "skua_shm"}};

std::vector<std::string> words_of(std::string_view list) {
  if (list.starts_with('^')) list.remove_prefix(1);
  std::vector<std::string> words;
  while (!list.empty()) {
    std::string_view word = list.substr(0, list.find(','));
    list.remove_prefix(std::min(word.size() + 1, list.size()));
    if (word.starts_with('\\')) word.remove_prefix(1);  // only says that it is no alias
    words.emplace_back(word);
  }
  return words;
}

// The setting, changed so that it lets `name` through.
std::string fix_list(const char* setting, const std::string& list, const std::string& name) {
  if (!list.starts_with('^'))
    return fmt::format("export {}={}{}{}", setting, list, list.empty() ? "" : ",", name);
  std::string others;
  for (const std::string& word : words_of(list)) {
    if (!list_allows(word, {name})) others += (others.empty() ? "^" : ",") + word;
  }
  return others.empty() ? fmt::format("unset {}", setting) : fmt::format("export {}='{}'", setting, others);
}

bool has_gpu_of(const Survey& survey, const std::string& vendor) {
  return std::ranges::count(survey.gpus(), vendor, &GpuEntry::vendor) != 0;
}

std::optional<Reason> judge_plugin(const Survey& survey, const UcxAnswer& ucx, const PluginAnswer& plugin) {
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
  if (list_allows(ucx.modules, {"skua" + plugin.name})) return std::nullopt;
  return md::chosen("plugin-disabled",
                    fmt::format("UCX_MODULES={} leaves out skua{}", ucx.modules, plugin.name),
                    fix_list("UCX_MODULES", ucx.modules, "skua" + plugin.name));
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

void judge_transports(const Survey& survey, const std::string& list, std::vector<Reason>& problems) {
  for (const std::string& word : words_of(list)) {
    const auto* domain = std::ranges::find(kDomainNames, word, [](const auto& entry) { return entry.first; });
    if (domain == std::end(kDomainNames)) continue;
    std::string mended = list;
    mended.replace(mended.find(word), word.size(), domain->second);
    problems.push_back(md::warning(
        "tls-names-domain",
        fmt::format("UCX_TLS holds {}, the name of a memory domain or module; its transport is {}", word,
                    domain->second),
        fmt::format("export UCX_TLS='{}'", mended)));
  }
  for (const host::GpuStack& stack : survey.machine.stacks) {
    const std::string& vendor = stack.family;
    if (!has_gpu_of(survey, vendor) || list_allows(list, {"skua_" + vendor})) continue;
    // Stock UCX's copy transport serves too, where that UCX has it.
    const bool stock = list_allows(list, {vendor + "_copy", vendor});
    problems.push_back((stock ? md::warning : md::cannot)(
        "tls-lacks-copy",
        fmt::format("UCX_TLS={} leaves out the copy transport skua_{}{}", list, vendor,
                    stock ? fmt::format(", so GPU buffers crash unless this UCX has {}_copy", vendor)
                          : ", so GPU buffers crash"),
        fix_list("UCX_TLS", list, "skua_" + vendor)));
  }
  if (!survey.ports.empty() && !list_allows(list, {"skua_rc"})) {
    problems.push_back(md::chosen("tls-lacks-rc",
                                  fmt::format("UCX_TLS={} leaves out skua_rc, whose routes these are", list),
                                  fix_list("UCX_TLS", list, "skua_rc")));
  }
}

}  // namespace

bool list_allows(std::string_view list, const std::vector<std::string>& names) {
  const bool listed = std::ranges::any_of(words_of(list), [&](const std::string& word) {
    return word == "all" || std::ranges::any_of(names, [&](const std::string& name) {
             return fnmatch(word.c_str(), name.c_str(), 0) == 0;
           });
  });
  return listed != list.starts_with('^');
}

std::vector<Reason> judge_ucx(const Survey& survey) {
  std::vector<Reason> problems;
  if (!survey.answers.ucx) return problems;
  const UcxAnswer& ucx = *survey.answers.ucx;
  if (!ucx.version_error.empty()) {
    problems.push_back(
        md::cannot("ucx-version", ucx.version_error,
                   "put the UCX that skua was built for first in LD_LIBRARY_PATH, or rebuild skua"));
  } else if (const auto lost = judge_search_path(ucx)) {
    problems.push_back(*lost);
  }
  for (const PluginAnswer& plugin : ucx.plugins) {
    if (const auto problem = judge_plugin(survey, ucx, plugin)) problems.push_back(*problem);
  }
  judge_transports(survey, ucx.transports, problems);
  return problems;
}

}  // namespace skua::info
