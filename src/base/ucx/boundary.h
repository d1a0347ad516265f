#pragma once

#include <ucs/type/status.h>

#include <type_traits>

// No exception may reach UCX.
namespace skua::ucx {

// Logs the exception that is being handled, and gives its status.
ucs_status_t status_of_exception() noexcept;

// Runs `body`. An exception becomes an error status, or zero where the result is a count or a truth.
template <class Body>
[[gnu::always_inline]] inline auto guarded(Body&& body) noexcept {
  using Outcome = decltype(body());
  try {
    return body();
  } catch (...) {
    const ucs_status_t status = status_of_exception();
    if constexpr (std::is_same_v<Outcome, ucs_status_t> || std::is_same_v<Outcome, long>) {
      return Outcome{status};
    } else {
      return Outcome();
    }
  }
}

// For the operations that we lack: converts to any function pointer that returns a status.
struct Unsupported {
  template <class... Args>
  using Function = ucs_status_t(Args...);

  template <class... Args>
  constexpr operator Function<Args...>*() const {
    return [](Args...) { return UCS_ERR_UNSUPPORTED; };
  }
};

}  // namespace skua::ucx
