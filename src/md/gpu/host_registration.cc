#include "md/gpu/host_registration.h"

#include <algorithm>

#include "base/log.h"

namespace skua::md {

std::optional<std::uintptr_t> HostRegistration::gpu_address(const Allocation& user, const std::byte* host,
                                                            std::size_t length) {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(host) - reinterpret_cast<std::uintptr_t>(address_);
  if (offset > length_ || length > length_ - offset) return std::nullopt;
  const std::lock_guard lock(mutex_);
  auto pin = std::ranges::find(pins_, user.runtime, &Pin::runtime);
  if (pin == pins_.end()) pin = pins_.insert(pin, Pin{user.runtime});
  if (pin->context != user.context) {
    auto range = user.runtime->pin(user, address_, length_);
    if (!range && log::first_time("pin host memory for copies")) {
      log::diag("{}; copies of this host memory take a slower, blocking path", range.error().message);
    }
    pin->context = user.context;
    if (range) pin->range = std::move(*range);
  }
  return pin->range ? std::optional(pin->range->gpu_address + offset) : std::nullopt;
}

}  // namespace skua::md
