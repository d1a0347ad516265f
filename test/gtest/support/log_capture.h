#pragma once

#include <gtest/gtest.h>
#include <ucs/debug/log_def.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace skua::test {

// Takes UCX's warnings and errors while it lives, and fails the test for each one that is not claimed.
class LogCapture {
 public:
  LogCapture() { ucs_log_push_handler(keep); }
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;
  ~LogCapture() {
    ucs_log_pop_handler();
    for (const std::string& line : std::exchange(lines_, {}))
      ADD_FAILURE() << "unexpected in the log: " << line;
  }

  // How many of the lines so far hold `text`.
  static std::size_t claim(std::string_view text) {
    const std::lock_guard lock(mutex_);
    return std::erase_if(lines_, [&](const std::string& line) { return line.find(text) != line.npos; });
  }

 private:
  static ucs_log_func_rc_t keep(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                                const char* format, va_list arguments) {
    if (level > UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
    char text[2048];
    std::vsnprintf(text, sizeof text, format, arguments);
    const std::lock_guard lock(mutex_);
    lines_.emplace_back(text);
    return UCS_LOG_FUNC_RC_STOP;
  }

  static inline std::mutex mutex_;
  static inline std::vector<std::string> lines_;
};

}  // namespace skua::test
