#include "base/host/kernel.h"

#include <sys/utsname.h>

#include <algorithm>
#include <vector>

namespace skua::host {
namespace {

struct Candidate {
  std::string path;
  std::string_view mount;
  bool needs_header = false;  // its name does not tie it to this kernel
};

// Adds `paths` under /, and then where containers mount their host.
void add_everywhere(std::vector<Candidate>& all, const std::vector<std::string>& paths, bool needs_header) {
  for (const std::string_view mount : {"", "/host", "/run/host", "/rootfs"}) {
    for (const std::string& path : paths) all.push_back({std::string(mount) + path, mount, needs_header});
  }
  for (const std::string& path : paths) {
    if (path.starts_with("/boot/") || path.starts_with("/usr/"))
      all.push_back({"/host-" + path.substr(1), "", needs_header});
  }
}

std::vector<Candidate> candidates(const std::string& release, const std::string& preferred) {
  std::vector<Candidate> all;
  if (!preferred.empty()) all.push_back({preferred, "", false});
  all.push_back({"/proc/config.gz", "", false});
  if (release.empty()) return all;
  add_everywhere(all,
                 {"/boot/config-" + release, "/usr/lib/modules/" + release + "/config",
                  "/lib/modules/" + release + "/config", "/lib/modules/" + release + "/build/.config",
                  "/usr/lib/ostree-boot/config-" + release, "/usr/lib/kernel/config-" + release,
                  "/usr/src/linux-headers-" + release + "/.config", "/usr/src/linux-" + release + "/.config",
                  "/usr/src/kernels/" + release + "/.config"},
                 false);
  add_everywhere(all, {"/boot/config", "/usr/src/linux/.config"}, true);
  return all;
}

std::string read_release(Root& root) {
  const auto plain = [](char c) { return c > ' ' && c <= '~' && c != '/'; };
  if (const auto release = root.first_line("/proc/sys/kernel/osrelease")) {
    if (release->size() < sizeof(utsname::release) && parse_version(*release) &&
        std::ranges::all_of(*release, plain))
      return *release;
    root.reject("not a kernel release");
  }
  utsname names{};
  return root.is_live() && uname(&names) == 0 ? names.release : "";
}

bool ask_config(Root& root, const Candidate& candidate, Kernel& kernel) {
  const auto parse = [&](const Input& input) -> Result<> {
    const auto config = parse_kernel_config(input);
    SKUA_TRY(config);
    if (candidate.needs_header && !names_release(config->version, kernel.release)) {
      return fail(UCS_ERR_INVALID_PARAM, "its header names {}, not this kernel",
                  config->version.empty() ? "no version" : config->version);
    }
    kernel.p2pdma = {config->p2pdma ? State::yes : State::no, candidate.path};
    if (config->move_notify != State::unknown) kernel.move_notify = {config->move_notify, candidate.path};
    return {};
  };
  return root.read(candidate.path, parse, candidate.mount);
}

void ask_symbols(Root& root, Kernel& kernel) {
  root.read(kSymbolsPath, [&](const Input& input) -> Result<> {
    const auto symbols = parse_kernel_symbols(input);
    SKUA_TRY(symbols);
    if (kernel.p2pdma.state == State::unknown)
      kernel.p2pdma = {symbols->p2pdma ? State::yes : State::no, kSymbolsPath};
    if (symbols->move_notify) kernel.move_notify = {State::yes, kSymbolsPath};
    return {};
  });
}

}  // namespace

Kernel collect_kernel(Root& root, const std::string& preferred_config) {
  Kernel kernel;
  kernel.release = read_release(root);
  const std::string preferred = preferred_config.empty() ? "" : root.to_host_path(preferred_config);
  for (const Candidate& candidate : candidates(kernel.release, preferred)) {
    if (ask_config(root, candidate, kernel)) break;
  }
  if (kernel.move_notify.state == State::unknown) ask_symbols(root, kernel);
  return kernel;
}

}  // namespace skua::host
