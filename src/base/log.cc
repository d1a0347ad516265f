#include "base/log.h"

#include <ucs/config/global_opts.h>
#include <ucs/debug/log_def.h>

#include <mutex>
#include <set>
#include <string>

namespace skua::log {
namespace {

ucs_log_level_t to_ucs(Level level) {
  constexpr ucs_log_level_t levels[] = {UCS_LOG_LEVEL_ERROR, UCS_LOG_LEVEL_WARN, UCS_LOG_LEVEL_DIAG,
                                        UCS_LOG_LEVEL_INFO, UCS_LOG_LEVEL_DEBUG};
  return levels[static_cast<int>(level)];
}

void dispatch(ucs_log_level_t level, const char* prefix, std::string_view text) {
  ucs_log_dispatch("skua", 0, "", level, &ucs_global_opts.log_component, "%s%.*s", prefix,
                   static_cast<int>(text.size()), text.data());
}

}  // namespace

bool enabled(Level level) noexcept { return to_ucs(level) <= ucs_global_opts.log_component.log_level; }

void write(Level level, fmt::string_view format, fmt::format_args args) noexcept {
  try {
    dispatch(to_ucs(level), "skua: ", fmt::vformat(format, args));
  } catch (const std::exception&) {  // out of memory: the bare text still says what happened
    dispatch(to_ucs(level), "skua: ", {format.data(), format.size()});
  }
}

void print(std::string_view line) noexcept { dispatch(UCS_LOG_LEVEL_PRINT, "", line); }

bool first_time(std::string_view topic) {
  // Never destroyed: UCX may call us while the process exits.
  static auto& topics = *new std::set<std::string, std::less<>>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return !topics.contains(topic) && topics.emplace(topic).second;
}

}  // namespace skua::log
