#pragma once

#include <fmt/core.h>

#include <string_view>

#include "base/result.h"

// All of skua's output goes through UCX's log, each line starting with "skua: ".
namespace skua::log {

enum class Level { error, warn, diag, info, debug };

bool enabled(Level level) noexcept;
void write(Level level, fmt::string_view format, fmt::format_args args) noexcept;

// Writes one line as it is, whatever the log level.
void print(std::string_view line) noexcept;

// True the first time that this process asks about `topic`.
bool first_time(std::string_view topic);

template <class... Args>
void at(Level level, fmt::format_string<Args...> format, Args&&... args) noexcept {
#if FMT_VERSION >= 100000
  if (enabled(level)) write(level, format.get(), fmt::make_format_args(args...));
#else
  if (enabled(level)) write(level, format, fmt::make_format_args(args...));
#endif
}

template <class... Args>
void error(fmt::format_string<Args...> format, Args&&... args) noexcept {
  at(Level::error, format, std::forward<Args>(args)...);
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) noexcept {
  at(Level::warn, format, std::forward<Args>(args)...);
}

template <class... Args>
void diag(fmt::format_string<Args...> format, Args&&... args) noexcept {
  at(Level::diag, format, std::forward<Args>(args)...);
}

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) noexcept {
  at(Level::debug, format, std::forward<Args>(args)...);
}

// Logs `error` and gives its status, to be returned to UCX.
inline ucs_status_t report(const Error& error, Level level = Level::error) noexcept {
  at(level, "{}", error.message);
  return error.status;
}

}  // namespace skua::log
