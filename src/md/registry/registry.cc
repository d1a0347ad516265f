#include "md/registry/registry.h"

#include <sys/timerfd.h>
#include <ucs/async/async_fwd.h>
#include <uct/api/uct.h>

#include <algorithm>

#include "base/log.h"
#include "base/random.h"
#include "base/ucx/boundary.h"
#include "md/gpu/vendors.h"
#include "md/registry/route_choice.h"

namespace skua::md {
namespace {

constexpr std::size_t kMaxStaleBindings = 8;  // of one registration
constexpr unsigned kMaxNarrowTries = 8;

struct Registries {
  std::mutex mutex;
  std::vector<Registry*> all;
};

Registries& registries() {
  static auto& process = *new Registries;  // outlives every exit handler
  return process;
}

Error outside(Range wanted, const char* what) {
  return fail(UCS_ERR_INVALID_ADDR, "{} bytes at {:#x} reach outside {}", wanted.length(), wanted.begin,
              what);
}

}  // namespace

Registry::Registry(Settings settings, Nic* nic, CacheLimits limits)
    : settings_(std::move(settings)), nic_(nic), sweep_seconds_(limits.sweep_seconds), cache_(limits) {
  const std::lock_guard lock(registries().mutex);
  registries().all.push_back(this);
}

Registry::~Registry() {
  if (timer_) ucs_async_remove_handler(timer_.get(), 1);
  const std::lock_guard lock(registries().mutex);
  std::erase(registries().all, this);
}

Result<Registration*> Registry::add(void* address, std::size_t length, std::uint64_t rights) {
  const auto begin = reinterpret_cast<std::uintptr_t>(address);
  if (address == nullptr || length == 0 || begin + length < begin) {
    return fail(UCS_ERR_INVALID_PARAM, "cannot register {} bytes at {}", length, address);
  }
  auto registration = std::make_unique<Registration>();
  const Range range = registration->range_ = {begin, begin + length};
  registration->rights_ = rights & UCT_MD_MEM_ACCESS_ALL;

  const std::lock_guard lock(mutex_);
  if (auto cached = cache_.take(range, registration->rights_)) {
    counters_.add(Counter::cache_hits);
    registration->bindings_.push_back(std::move(cached));
  } else if (const Binding& binding = bind(*registration, range, range);
             !binding.is_gpu() && !binding.refusal && binding.reasons.empty()) {
    registration->fixed_access_ = &binding.access;
  }
  registration->index_ = live_.size();
  return live_.emplace_back(std::move(registration)).get();
}

void Registry::remove(Registration* registration, bool invalidate) {
  const std::lock_guard lock(mutex_);
  for (auto& binding : registration->bindings_) {
    if (!invalidate && binding->is_gpu() && binding->access.direct &&
        binding->range == registration->range_) {
      cache_.put(std::move(binding));
    } else {
      unbind(*binding);
    }
  }
  live_.back()->index_ = registration->index_;
  std::swap(live_[registration->index_], live_.back());
  live_.pop_back();
}

Result<Access> Registry::access(Registration& registration, std::uintptr_t address, std::size_t length) {
  const Range wanted{address, address + length};
  if (registration.fixed_access_ != nullptr && registration.range_.holds(wanted)) {
    return *registration.fixed_access_;
  }

  const std::lock_guard lock(mutex_);
  if (!stretch(registration, wanted)) return outside(wanted, "their registration");
  Binding& binding = current_binding(registration, wanted);
  if (!binding.range.holds(wanted)) return outside(wanted, "their GPU allocation");
  if (binding.refusal) return *binding.refusal;
  announce_downgrade(binding);
  return binding.access;
}

Result<RemoteKey> Registry::key(Registration& registration, void* address, std::size_t length) {
  std::unique_lock lock(mutex_, std::defer_lock);
  if (registration.fixed_access_ == nullptr) lock.lock();
  Range wanted = registration.range_;
  if (const auto begin = reinterpret_cast<std::uintptr_t>(address);
      begin >= wanted.begin && begin < wanted.end) {
    stretch(registration, {begin, begin + length});
    wanted = {begin, begin + std::clamp<std::size_t>(length, 1, registration.range_.end - begin)};
  }
  const Binding& binding = lock ? current_binding(registration, wanted) : *registration.bindings_.front();
  const Access& access = binding.access;
  return RemoteKey(access.route, access.direct, access.needs_flush,
                   access.direct ? access.remote_key : binding.token);
}

Result<std::shared_ptr<Binding>> Registry::admit(std::uint64_t token, std::uintptr_t address,
                                                 std::size_t length, std::uint64_t right) {
  const Range wanted{address, address + length};
  const std::lock_guard lock(mutex_);
  const auto found = by_token_.find(token);
  if (found == by_token_.end()) return fail(UCS_ERR_INVALID_ADDR, "the key names no live registration");
  Binding& binding = *found->second;
  if (!binding.range.holds(wanted)) return outside(wanted, "the key's registration");
  if ((binding.access.rights & right) == 0) {
    return fail(UCS_ERR_REJECTED, "the buffer is not registered for remote {}",
                right == UCT_MD_MEM_ACCESS_REMOTE_PUT ? "writes" : "reads");
  }
  if (!binding.is_current(wanted)) return fail(UCS_ERR_INVALID_ADDR, "the key's GPU memory has been freed");
  if (binding.refusal) return *binding.refusal;
  announce_downgrade(binding);
  return found->second;
}

void Registry::sweep() {
  const std::lock_guard lock(mutex_);
  cache_.drop_stale();
  for (const auto& registration : live_) unbind_dead(*registration);
}

void Registry::drop_all_cached() {
  const std::lock_guard all_lock(registries().mutex);
  for (Registry* registry : registries().all) {
    registry->sweep();
    const std::lock_guard lock(registry->mutex_);
    registry->cache_.clear();
  }
}

void Registry::for_each_nic(const std::function<void(Nic&, const Settings&)>& visit) {
  const std::lock_guard all_lock(registries().mutex);
  for (Registry* registry : registries().all) {
    if (registry->nic_ == nullptr) continue;
    const std::lock_guard lock(registry->mutex_);
    visit(*registry->nic_, registry->settings_);
  }
}

// Where UCX's cuda_cpy describes a buffer that spans VMM chunks, UCP registers only the first. So what this
// side itself asks for may go on in further chunks. Gives whether the registration now holds `wanted`.
bool Registry::stretch(Registration& registration, Range wanted) {
  Range& range = registration.range_;
  if (range.holds(wanted)) return true;
  if (registration.fixed_access_ != nullptr || wanted.end < wanted.begin) return false;
  if (wanted.begin < range.begin || wanted.begin >= range.end) return false;
  const auto last = classify(reinterpret_cast<const void*>(wanted.end - 1));
  if (!last || last->kind != MemoryKind::vmm || last->base < range.end) return false;
  range.end = last->base + last->length;
  return true;
}

// The binding may stop short of `wanted`, where the allocation does.
Binding& Registry::current_binding(Registration& registration, Range wanted) {
  auto& bindings = registration.bindings_;
  const auto serves = [&](const std::shared_ptr<Binding>& binding) {
    const Allocation& allocation = binding->access.allocation;
    const bool ends_with_allocation = binding->is_gpu() && allocation.kind != MemoryKind::vmm &&
                                      binding->range.end == allocation.base + allocation.length;
    const Range part{wanted.begin,
                     ends_with_allocation ? std::min(wanted.end, binding->range.end) : wanted.end};
    return part.begin < part.end && binding->range.holds(part) && binding->is_current(part);
  };
  const auto found = std::find_if(bindings.rbegin(), bindings.rend(), serves);
  if (found == bindings.rend()) {
    unbind_dead(registration);
    return bind(registration, wanted, registration.range_);
  }
  // UCP registers whole allocations, and a small BAR may still hold the part that is used.
  Binding& binding = **found;
  if (!binding.access.direct && binding.lacked_room && wanted.length() <= binding.range.length() / 2 &&
      registration.narrow_tries_ < kMaxNarrowTries) {
    ++registration.narrow_tries_;
    return bind(registration, wanted, wanted);
  }
  return binding;
}

Binding& Registry::bind(Registration& registration, Range wanted, Range limits) {
  const auto binding = std::make_shared<Binding>(wanted, limits, registration.rights_);
  choose_route(*binding, settings_, nic_, [&] {
    const bool had_any = !cache_.empty();
    cache_.clear();
    return had_any;
  });
  registration.bindings_.push_back(binding);
  if (!binding->access.direct) {
    do {
      binding->token = random_bits() & RemoteKey::kTokenMask;
    } while (!by_token_.emplace(binding->token, binding).second);
  } else if (binding->is_gpu()) {
    start_sweeping();
  }
  counters_.add(Counter::registrations);
  return *binding;
}

void Registry::unbind(Binding& binding) {
  binding.revoke();
  if (!binding.access.direct) by_token_.erase(binding.token);
}

// A VMM binding that has lost only some chunks may still carry transfers, so a few of those stay.
void Registry::unbind_dead(Registration& registration) {
  auto& bindings = registration.bindings_;
  std::size_t stale = 0;
  for (std::size_t i = bindings.size(); i-- > 0;) {
    Binding& binding = *bindings[i];
    if (binding.is_current(binding.range) || (!binding.is_dead() && ++stale <= kMaxStaleBindings)) continue;
    unbind(binding);
    bindings.erase(bindings.begin() + static_cast<std::ptrdiff_t>(i));
  }
}

// At first use, because UCP registers a buffer with every wire, also those that never carry it.
void Registry::announce_downgrade(Binding& binding) {
  if (binding.reasons.empty()) return;
  counters_.add(Counter::downgrades);
  for (const Reason& reason : std::exchange(binding.reasons, {})) {
    if (!log::first_time(fmt::format("downgrade {} {}", reason.code, binding.access.allocation.device)))
      continue;
    log::warn("staging instead of zero-copy: {} [{}] Fix: {}", reason.text, reason.code, reason.fix);
  }
}

// A registration keeps GPU memory alive after the application has freed it.
void Registry::start_sweeping() {
  if (timer_) return;
  const auto tick = [](int fd, ucs_event_set_types_t /*events*/, void* registry) {
    std::uint64_t expirations = 0;
    if (read(fd, &expirations, sizeof expirations) < 0) return;
    ucx::guarded([&] { static_cast<Registry*>(registry)->sweep(); });
  };
  const itimerspec period{{sweep_seconds_, 0}, {sweep_seconds_, 0}};
  FileDescriptor timer(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (timer && timerfd_settime(timer.get(), 0, &period, nullptr) == 0 &&
      ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD_SPINLOCK, timer.get(), UCS_EVENT_SET_EVREAD, tick,
                                  this, nullptr) == UCS_OK) {
    timer_ = std::move(timer);
  }
}

}  // namespace skua::md
