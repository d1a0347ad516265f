#include "tools/info/anonymiser.h"

#include <algorithm>
#include <cctype>

namespace skua::info {
namespace {

// The starts of the lines to keep, in files that hold much else.
const std::map<std::string, std::vector<std::string_view>> kWantedLines = {
    {"/proc/cpuinfo", {"vendor_id", "cpu family", "CPU implementer", "isa", "cpu\t"}},
    {"/proc/self/limits", {"Max locked memory"}},
    {"/proc/self/status", {"CapEff:", "Seccomp:", "VmPin:"}}};

bool in_word(const std::string& text, std::size_t at) {
  return at < text.size() && (std::isalnum(static_cast<unsigned char>(text[at])) != 0 || text[at] == '_');
}

void replace_words(std::string& text, const std::string& from, const std::string& to) {
  for (std::size_t at = 0; !from.empty() && (at = text.find(from, at)) != std::string::npos;) {
    const bool whole = (!in_word(text, at - 1) || !in_word(from, 0)) && !in_word(text, at + from.size());
    if (whole) text.replace(at, from.size(), to);
    at += whole ? to.size() : 1;
  }
}

// udev can name a NIC for its GUID or MAC address: "rocex525400c0fe123455".
bool holds_address(const std::string& name) {
  constexpr std::size_t kDigits = 12;
  return name.size() > kDigits && host::to_number(name.substr(name.size() - kDigits), 16);
}

template <class Parse, class Write>
std::string rewrite(host::Root& root, const host::Source& source, Parse parse, Write write) {
  std::string text;
  root.read(source.location, [&](const host::Input& input) -> Result<> {
    const auto parsed = parse(input);
    SKUA_TRY(parsed);
    text = write(*parsed);
    return {};
  });
  return text;
}

}  // namespace

Anonymiser::Anonymiser(host::Root& root, const Survey& survey) : root_(root), survey_(survey) {
  if (const auto name = root.first_line("/proc/sys/kernel/hostname"))
    host_names_ = {*name, name->substr(0, name->find('.'))};

  if (const std::string& setting = survey.settings.kernel_config; !setting.empty()) {
    const std::string path = root.to_host_path(setting);
    const auto source = std::ranges::find(survey.sources, path, &host::Source::path);
    // Each folder on the way is in the snapshot too, so the longer paths go first.
    for (std::string part : {path, source != survey.sources.end() ? source->location : ""}) {
      for (; std::ranges::count(part, '/') > 1 || part == path; part.erase(part.rfind('/')))
        renames_.emplace_back(part, scrub(part));
    }
  }
  renames_.emplace_back(survey.kernel.release, scrub(survey.kernel.release));
  for (const host::Nic& nic : survey.machine.nics) {
    if (!holds_address(nic.name)) continue;
    std::string name = nic.name.substr(0, nic.name.rfind('x') + 1);
    renames_.emplace_back(nic.name,
                          fmt::format("{}{:0{}}", name, renames_.size(), nic.name.size() - name.size()));
  }
}

std::string Anonymiser::rename(std::string text) const {
  for (const auto& [from, to] : renames_) replace_words(text, from, to);
  return text;
}

std::string Anonymiser::scrub(std::string text) const {
  for (const std::string_view homes : {"/home/", "/users/"}) {
    for (std::size_t at = 0; (at = text.find(homes, at)) != std::string::npos;) {
      at += homes.size();
      text.replace(at, text.find_first_of("/ :", at) - at, "user");
    }
  }
  for (const std::string& name : host_names_) replace_words(text, name, "hostname");
  return text;
}

Manifest Anonymiser::scrub(Manifest manifest) const {
  const auto clean = [&](std::string& text) { text = scrub(rename(text)); };
  if (std::string& path = manifest.settings.kernel_config; !path.empty())
    path = rename(root_.to_host_path(path));
  for (auto [path, why] : std::exchange(manifest.skipped, {})) manifest.skipped[rename(path)] = scrub(why);

  Answers& answers = manifest.answers;
  if (answers.ucx) {
    clean(answers.ucx->version_error);
    answers.ucx->net_devices = rename(answers.ucx->net_devices);
    for (PluginAnswer& plugin : answers.ucx->plugins) {
      clean(plugin.path);
      clean(plugin.error);
    }
  }
  for (DriverAnswer& driver : answers.drivers) clean(driver.error);
  if (answers.verbs) {
    clean(answers.verbs->error);
    for (NicAnswer& nic : answers.verbs->nics) nic.name = rename(nic.name);
  }
  for (Trial& trial : answers.trials) {
    trial.nic = rename(trial.nic);
    clean(trial.detail);
  }
  for (Trial& trial : answers.intra_node_trials) clean(trial.detail);
  return manifest;
}

// Keeps the kind of address, and which entries are equal.
std::string Anonymiser::replace_gid(const std::string& text) {
  const host::GidAddress address = host::parse_gid(text).value_or(host::GidAddress{});
  constexpr const char* prefixes[] = {"0000:0000:0000:0000:0000:ffff:c612",
                                      "fd00:5c0a:0000:0000:0000:0000:0000",
                                      "fe80:0000:0000:0000:0000:0000:5c0a"};
  const host::GidKind kind = host::kind_of(address);
  if (kind == host::GidKind::hole) return "0000:0000:0000:0000:0000:0000:0000:0000\n";
  const int number = gid_numbers_.emplace(address, gid_numbers_.size() + 1).first->second;
  return fmt::format("{}:{:04x}\n", prefixes[static_cast<int>(kind)], number & 0xffff);
}

std::string Anonymiser::chosen_lines(const host::Source& source) {
  constexpr std::size_t kMostLines = 6;  // a device's BARs
  const auto wanted = kWantedLines.find(source.path);
  std::size_t left = wanted != kWantedLines.end() || source.path.ends_with("/resource") ? kMostLines : 1;
  std::string text;
  root_.read_lines(source.location, [&](host::Line line) {
    const auto starts = [&](std::string_view start) { return line.text.starts_with(start); };
    if (wanted != kWantedLines.end() && std::ranges::none_of(wanted->second, starts)) return true;
    text += fmt::format("{}\n", line.text);
    return --left > 0;
  });
  return text.empty() ? "(nothing of use)\n" : text;
}

std::string Anonymiser::excerpt(const host::Source& source) {
  const std::string& path = source.path;
  if (path == host::kSymbolsPath)
    return rewrite(root_, source, host::parse_kernel_symbols,
                   [](const auto& symbols) { return to_text(symbols); });
  if (path == survey_.kernel.p2pdma.source) {
    return rewrite(root_, source, host::parse_kernel_config, [&](host::KernelConfig config) {
      config.version = scrub(config.version);
      return to_text(config);
    });
  }
  // A configuration space holds the device's serial number.
  if (path.ends_with("/config")) return rewrite(root_, source, host::parse_acs, host::to_config_space);
  const auto has_banner = [&](const host::GpuFamily* family) {
    return family->banner_path != nullptr && path == family->banner_path;
  };
  if (std::ranges::any_of(md::gpu_families(), has_banner))
    return host::banner_of(chosen_lines(source)) + "\n";
  if (path.find("/gids/") != std::string::npos)
    return replace_gid(std::string(host::trim(chosen_lines(source))));
  return rename(chosen_lines(source));
}

}  // namespace skua::info
