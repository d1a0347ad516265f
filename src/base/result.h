#pragma once

#include <fmt/core.h>
#include <ucs/type/status.h>

#include <optional>
#include <string>
#include <utility>

namespace skua {

// A failure on its way to the place that understands it well enough to log it.
struct Error {
  ucs_status_t status = UCS_ERR_IO_ERROR;
  std::string message;
  int system_error = 0;  // errno, where one caused it
};

template <class... Args>
Error fail(ucs_status_t status, fmt::format_string<Args...> format, Args&&... args) {
  return {status, fmt::format(format, std::forward<Args>(args)...)};
}

// "`call` failed: <text of `error`>", with the UCX status that is nearest to it.
Error system_failure(std::string_view call, int error);

template <class T = void>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Error error) : error_(std::move(error)) {}

  explicit operator bool() const { return value_.has_value(); }
  T& operator*() { return *value_; }
  const T& operator*() const { return *value_; }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }
  const Error& error() const { return *error_; }

 private:
  std::optional<T> value_;
  std::optional<Error> error_;
};

template <>
class [[nodiscard]] Result<void> {
 public:
  Result() = default;
  Result(Error error) : error_(std::move(error)) {}

  explicit operator bool() const { return !error_; }
  const Error& error() const { return *error_; }

 private:
  std::optional<Error> error_;
};

}  // namespace skua

// Returns the error of a failed Result from the enclosing function.
#define SKUA_TRY(expression)                                            \
  do {                                                                  \
    if (const auto& tried = (expression); !tried) return tried.error(); \
  } while (false)
