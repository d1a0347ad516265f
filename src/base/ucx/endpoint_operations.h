#pragma once

#include <uct/api/uct.h>

#include <type_traits>

#include "base/ucx/boundary.h"
#include "base/ucx/interface.h"

namespace skua::ucx {

// The active message with which UCP sets up an endpoint. Until its answer comes, UCP sends nothing else on
// the lane, not even a keepalive.
inline constexpr std::uint8_t kWireupMessage = 1;
namespace detail {

template <class Endpoint, auto Method, class Outcome, class... Args>
void bind(Outcome (*&slot)(uct_ep_h, Args...)) {
  slot = [](uct_ep_h endpoint, Args... args) {
    const WorkerLock::Guard guard(static_cast<Interface*>(endpoint->iface)->lock());
    // Out of line, the closure would cost a short message thirty instructions.
    return guarded([&]() __attribute__((always_inline))->Outcome {
      return (static_cast<Endpoint&>(*endpoint).*Method)(args...);
    });
  };
}

template <class Outcome, class... Args>
void refuse(Outcome (*&slot)(uct_ep_h, Args...)) {
  slot = [](uct_ep_h, Args...) { return static_cast<Outcome>(UCS_ERR_UNSUPPORTED); };
}

}  // namespace detail

// UCT's data path, bound to the public methods of `Endpoint` that bear the same names and take the same
// arguments after the endpoint. An operation without a method is unsupported.
template <class Endpoint>
uct_iface_ops_t endpoint_operations() {
  uct_iface_ops_t ops{};
#define SKUA_BIND(name)                                     \
  if constexpr (requires { &Endpoint::name; }) {            \
    detail::bind<Endpoint, &Endpoint::name>(ops.ep_##name); \
  } else {                                                  \
    detail::refuse(ops.ep_##name);                          \
  }
  SKUA_BIND(put_short)
  SKUA_BIND(put_bcopy)
  SKUA_BIND(put_zcopy)
  SKUA_BIND(get_short)
  SKUA_BIND(get_bcopy)
  SKUA_BIND(get_zcopy)
  SKUA_BIND(am_short)
  SKUA_BIND(am_short_iov)
  SKUA_BIND(am_bcopy)
  SKUA_BIND(am_zcopy)
  SKUA_BIND(atomic_cswap64)
  SKUA_BIND(atomic_cswap32)
  SKUA_BIND(atomic32_post)
  SKUA_BIND(atomic64_post)
  SKUA_BIND(atomic32_fetch)
  SKUA_BIND(atomic64_fetch)
  SKUA_BIND(pending_add)
  SKUA_BIND(flush)
  SKUA_BIND(fence)
  SKUA_BIND(check)
#undef SKUA_BIND
  // It takes the lock itself: UCP also calls it from its asynchronous thread, for an endpoint with no
  // requests.
  if constexpr (requires { &Endpoint::pending_purge; }) {
    ops.ep_pending_purge = [](uct_ep_h endpoint, uct_pending_purge_callback_t callback, void* argument) {
      guarded([&] { static_cast<Endpoint&>(*endpoint).pending_purge(callback, argument); });
    };
  } else {
    ops.ep_pending_purge = [](uct_ep_h, uct_pending_purge_callback_t, void*) {};
  }
  return ops;
}

}  // namespace skua::ucx
