#include "tools/info/loopback.h"

#include "base/library.h"

namespace skua::info {
namespace {

Result<const verbs::Probe*> load_probe() {
  const auto plugin = Library::open("libskua_rc.so.0");
  SKUA_TRY(plugin);
  decltype(&verbs::skua_verbs_probe) probe = nullptr;
  if (plugin->find("skua_verbs_probe", probe)) return probe();
  return fail(UCS_ERR_UNSUPPORTED, "libskua_rc.so.0 is of another release of skua");
}

}  // namespace

VerbsAnswer ask_verbs() {
  const auto probe = load_probe();
  const auto names = probe ? (*probe)->names() : probe.error();
  if (!names) return {names.error().message, {}};
  VerbsAnswer answer;
  for (const std::string& name : *names) {
    const auto nic = (*probe)->open(name);
    answer.nics.push_back(
        {name, nic ? "" : nic.error().message, nic ? (*nic)->imports_dmabuf() : std::nullopt});
  }
  return answer;
}

Result<std::unique_ptr<Loopback>> open_loopback(const std::string& nic) {
  const auto probe = load_probe();
  SKUA_TRY(probe);
  return (*probe)->open(nic);
}

}  // namespace skua::info
