#include "md/registry/registry.h"

#include <uct/api/uct.h>

#include <algorithm>

#include "base/log.h"
#include "base/ucx/boundary.h"
#include "base/ucx/memory_events.h"
#include "md/gpu/allocation_ledger.h"
#include "md/gpu/vendors.h"
#include "md/registry/chunk_runs.h"
#include "md/registry/route_choice.h"

namespace skua::md {
namespace {

constexpr std::size_t kMaxStaleBindings = 8;  // of one registration
constexpr unsigned kMaxNarrowTries = 8;
constexpr std::chrono::milliseconds kExportSweepInterval{250};

// A peer that holds a lease for longer has stopped or died. If it goes on, its operation fails.
constexpr std::chrono::milliseconds kPatienceWithPeers{250};

struct Registries {
  std::mutex mutex;
  std::vector<Registry*> all;
};

Registries& registries() {
  static auto& process = *new Registries;  // outlives every exit handler
  return process;
}

void end_peers_leases(const Directory& directory, std::uint64_t token) {
  directory.key(token).leases.end(Directory::generation_of(token), kPatienceWithPeers);
}

Error freed() { return fail(UCS_ERR_INVALID_ADDR, "the key's GPU memory has been freed"); }

Error outside(Range wanted, const char* what) {
  return fail(UCS_ERR_INVALID_ADDR, "{} bytes at {:#x} reach outside {}", wanted.length(), wanted.begin,
              what);
}

}  // namespace

// Holds the mutex. The bindings that were dropped under it are revoked after it, since that waits for
// copies and calls drivers.
class Registry::Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(Registry& registry) : unique_lock(registry.mutex_), registry_(registry) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() { release_all(); }

  void release_all() {
    if (owns_lock()) unlock();
    for (const auto& binding : std::exchange(dropped, {})) registry_.revoke(*binding);
  }

  Bindings dropped;

 private:
  Registry& registry_;
};

Registry::Registry(Settings settings, Nic* nic, CacheLimits limits)
    : settings_(std::move(settings)), nic_(nic), sweep_seconds_(limits.sweep_seconds), cache_(limits) {
  static std::once_flag once;
  std::call_once(once, ucx::watch_gpu_frees, [](std::uintptr_t begin, std::uintptr_t end, bool may_be_live) {
    ucx::guarded([&] { before_free({begin, end}, may_be_live); });
  });
  const std::lock_guard lock(registries().mutex);
  registries().all.push_back(this);
}

Registry::~Registry() {
  sweeper_.reset();
  // A child shares its parent's directory.
  while (!process_.inherited() && !live_.empty()) remove(live_.back().get(), true);
  const std::lock_guard lock(registries().mutex);
  std::erase(registries().all, this);
  if (exports_ && !process_.inherited()) exports_->drop_regions({0, UINTPTR_MAX}, false);
}

Result<Registration*> Registry::add(void* address, std::size_t length, std::uint64_t rights) {
  const auto begin = reinterpret_cast<std::uintptr_t>(address);
  if (address == nullptr || length == 0 || begin + length < begin) {
    return fail(UCS_ERR_INVALID_PARAM, "cannot register {} bytes at {}", length, address);
  }
  auto registration = std::make_unique<Registration>();
  const Range range = registration->range_ = {begin, begin + length};
  registration->rights_ = rights & UCT_MD_MEM_ACCESS_ALL;

  Lock lock(*this);
  if (auto cached = cache_.take(range, registration->rights_, lock.dropped)) {
    counters_.add(Counter::cache_hits);
    publish(cached);
    registration->bindings_.push_back(std::move(cached));
  } else if (const Binding& binding = bind(lock, *registration, range, range);
             !binding.is_gpu() && binding.range == range && !binding.refusal && binding.reasons.empty()) {
    registration->fixed_access_ = &binding.access;
  }
  registration->runtime_ = registration->bindings_.front()->access.allocation.runtime;
  registration->index_ = live_.size();
  return live_.emplace_back(std::move(registration)).get();
}

void Registry::remove(Registration* registration, bool invalidate) {
  Lock lock(*this);
  for (auto& binding : registration->bindings_) {
    unpublish(binding);
    if (!invalidate && binding->pins_gpu_memory() && binding->range == registration->range_) {
      cache_.put(std::move(binding), lock.dropped);
    } else {
      lock.dropped.push_back(std::move(binding));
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

  Lock lock(*this);
  if (!stretch(registration, wanted)) return outside(wanted, "their registration");
  Binding& binding = current_binding(lock, registration, wanted);
  if (!binding.range.holds(wanted)) return outside(wanted, "their GPU allocation");
  if (binding.refusal) return *binding.refusal;
  announce_downgrade(binding);
  const Access access = binding.access_to(wanted);
  if (!access.checked.holds(wanted)) join_chunks_in_cache(wanted, registration.range_);
  return access;
}

Result<RemoteKey> Registry::key(Registration& registration, void* address, std::size_t length) {
  std::optional<Lock> lock;
  if (registration.fixed_access_ == nullptr) lock.emplace(*this);
  Range wanted = registration.range_;
  if (const auto begin = reinterpret_cast<std::uintptr_t>(address);
      begin >= wanted.begin && begin < wanted.end) {
    stretch(registration, {begin, begin + length});
    wanted = {begin, begin + std::clamp<std::size_t>(length, 1, registration.range_.end - begin)};
  }
  const Binding& binding =
      lock ? current_binding(*lock, registration, wanted) : *registration.bindings_.front();
  if (binding.piece_at(wanted.begin).end < std::min(wanted.end, binding.range.end)) {
    join_chunks_in_cache(wanted, registration.range_);
  }
  const Access& access = binding.access;
  if (access.by_chunk) return RemoteKey(Route::staged, false, false, binding.token);
  return RemoteKey(access.route, access.direct, access.needs_flush,
                   access.direct ? access.remote_key : binding.token);
}

Result<std::shared_ptr<Binding>> Registry::admit(std::uint64_t token, std::uintptr_t address,
                                                 std::size_t length, std::uint64_t right) {
  const Range wanted{address, address + length};
  const std::lock_guard lock(mutex_);
  const auto found = by_token_.find(token);
  if (found == by_token_.end()) return no_such_key();
  Binding& binding = *found->second;
  SKUA_TRY(check_access(binding.range, binding.access.rights, wanted, right));
  if (!binding.is_current(wanted)) return freed();
  if (!binding.is_mapped(wanted)) return fail(UCS_ERR_INVALID_ADDR, "the key's memory has been unmapped");
  if (right == UCT_MD_MEM_ACCESS_REMOTE_ATOMIC) return found->second;
  if (binding.refusal) return *binding.refusal;
  announce_downgrade(binding);
  return found->second;
}

Result<Export> Registry::export_at(std::uint64_t token, std::uintptr_t address) {
  const auto found = allocation_for_peer(token, address);
  SKUA_TRY(found);
  const Allocation& allocation = found->allocation;
  auto handle = allocation.shareable ? allocation.runtime->export_memory(allocation)
                                     : fail(UCS_ERR_UNSUPPORTED, "the memory cannot be shared");
  const std::lock_guard lock(mutex_);
  if (!by_token_.contains(token) || !found->leases->is_live()) return no_such_key();
  if (!handle) {
    exports_->directory()->key(token).shareable = false;
    return handle.error();
  }
  const auto region = exports_->add_region(allocation);
  SKUA_TRY(region);
  start_sweeping();
  return Export{{allocation.base, allocation.base + allocation.length}, *region, std::move(*handle)};
}

Result<OwnExport> Registry::export_in_process(std::uint64_t token, std::uintptr_t address) {
  const std::lock_guard all_lock(registries().mutex);
  for (Registry* registry : registries().all) {
    std::unique_lock lock(registry->mutex_);
    if (!registry->exports_ || !registry->by_token_.contains(token)) continue;
    lock.unlock();
    return registry->allocation_for_peer(token, address);
  }
  return no_such_key();
}

Result<OwnExport> Registry::allocation_for_peer(std::uint64_t token, std::uintptr_t address) {
  const auto binding = admit(token, address, 1, UCT_MD_MEM_ACCESS_REMOTE_PUT | UCT_MD_MEM_ACCESS_REMOTE_GET);
  SKUA_TRY(binding);
  const auto allocation = classify(reinterpret_cast<const void*>(address));
  const std::lock_guard lock(mutex_);
  if (!(*binding)->is_gpu() || !exports_) return fail(UCS_ERR_UNSUPPORTED, "the memory cannot be shared");
  const auto leases = (*binding)->leases_at(address);
  if (!leases->is_live()) return freed();
  if (!allocation) return fail(UCS_ERR_IO_ERROR, "the driver does not say what the memory is");
  const OwnExport found{*allocation, leases};
  if (exports_->has_region(*allocation)) return found;
  // Keys to what lay here before must not lead to the new mapping.
  const Range range{allocation->base, allocation->base + allocation->length};
  for (const auto& [other, older] : by_token_) {
    if (!older->range.overlaps(range) || older->is_current(range)) continue;
    older->superseded = true;
    exports_->directory()->key(other).leases.close();
  }
  return found;
}

Result<std::shared_ptr<Directory>> Registry::directory() {
  const std::lock_guard lock(mutex_);
  SKUA_TRY(open_exports());
  return exports_->directory();
}

Result<> Registry::open_exports() {
  if (exports_) return {};
  auto directory = Directory::create(settings_);
  SKUA_TRY(directory);
  exports_.emplace(std::move(*directory));
  return {};
}

// UCP's cache may keep a region past ucp_mem_unmap(), so a free can be the first that skua hears.
void Registry::before_free(Range range, bool may_be_live) {
  const Range gone = may_be_live ? Range() : AllocationLeases::end_within(range);
  std::vector<std::pair<std::shared_ptr<Directory>, std::uint64_t>> mapped_keys;
  std::unique_lock all_lock(registries().mutex);
  for (Registry* registry : registries().all) {
    if (registry->nic_ != nullptr || registry->process_.inherited()) continue;
    const std::lock_guard lock(registry->mutex_);
    if (!registry->exports_ || !registry->exports_->drop_regions(range, false)) continue;
    for (const auto& [token, binding] : registry->by_token_) {
      if (gone.holds(binding->range)) mapped_keys.emplace_back(registry->exports_->directory(), token);
    }
  }
  all_lock.unlock();
  // A peer's mapping keeps the pages, but a small allocation's place in them goes to the next one.
  for (const auto& [directory, token] : mapped_keys) end_peers_leases(*directory, token);
}

void Registry::sweep() {
  Lock lock(*this);
  if (exports_) {
    exports_->drop_regions({0, UINTPTR_MAX}, true);
    return;
  }
  cache_.drop_stale(lock.dropped);
  for (const auto& registration : live_) unbind_dead(lock, *registration);
}

void Registry::drop_all_cached() {
  const std::lock_guard all_lock(registries().mutex);
  for (Registry* registry : registries().all) {
    registry->sweep();
    Lock lock(*registry);
    registry->cache_.clear(lock.dropped);
  }
}

void Registry::for_each_nic(const std::function<void(Nic&, const Settings&)>& visit) {
  const std::lock_guard all_lock(registries().mutex);
  for (Registry* registry : registries().all) {
    if (registry->nic_ != nullptr) visit(*registry->nic_, registry->settings_);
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
Binding& Registry::current_binding(Lock& lock, Registration& registration, Range wanted) {
  auto& bindings = registration.bindings_;
  const auto serves = [&](const std::shared_ptr<Binding>& binding) {
    const Allocation& allocation = binding->access.allocation;
    const bool ends_with_allocation = binding->is_gpu() && allocation.kind != MemoryKind::vmm &&
                                      binding->range.end == allocation.base + allocation.length;
    const Range part{wanted.begin,
                     ends_with_allocation ? std::min(wanted.end, binding->range.end) : wanted.end};
    return part.begin < part.end && binding->range.holds(part) && !binding->superseded &&
           binding->is_current(part);
  };
  const auto found = std::find_if(bindings.rbegin(), bindings.rend(), serves);
  if (found == bindings.rend()) {
    unbind_dead(lock, registration);
    return bind(lock, registration, wanted, registration.range_);
  }
  // UCP registers whole allocations, and a small BAR may still hold the part that is used.
  Binding& binding = **found;
  if (binding.chunks.empty() && binding.lacked_room && wanted.length() <= binding.range.length() / 2 &&
      registration.narrow_tries_ < kMaxNarrowTries) {
    ++registration.narrow_tries_;
    return bind(lock, registration, wanted, wanted);
  }
  return binding;
}

// Registering takes milliseconds, in which other threads go on with the registry.
Binding& Registry::bind(Lock& lock, Registration& registration, Range wanted, Range limits) {
  lock.release_all();
  const auto binding = std::make_shared<Binding>(wanted, limits, registration.rights_);
  // UCP joins overlapping regions. One whose start was freed unseen looks like host memory, and is not.
  if (!binding->is_gpu())
    binding->range.end = AllocationLedger::of_process().next_allocation(wanted.begin, wanted.end);
  choose_route(*binding, settings_, nic_, [&] {
    Lock inner(*this);
    cache_.clear(inner.dropped);
    return !inner.dropped.empty();
  });
  lock.lock();
  registration.bindings_.push_back(binding);
  publish(binding);
  if (binding->pins_gpu_memory()) start_sweeping();
  counters_.add(Counter::registrations);
  return *binding;
}

void Registry::publish(const std::shared_ptr<Binding>& binding) {
  const Access& access = binding->access;
  if (access.direct) {
    binding->token = RemoteKey(access.route, true, false, access.remote_key).name();
  } else {
    const bool is_shared = nic_ == nullptr && !process_.inherited() && open_exports();
    binding->token =
        is_shared ? exports_->add_key(*binding) : Directory::make_token(access.by_chunk ? kSlotOfChunks : 0);
  }
  by_token_[binding->token] = binding;
}

void Registry::unpublish(const std::shared_ptr<Binding>& binding) {
  // A NIC may give two registrations one key.
  const auto entry = by_token_.find(binding->token);
  if (entry != by_token_.end() && entry->second == binding) by_token_.erase(entry);
}

void Registry::revoke(Binding& binding) {
  if (process_.inherited()) return;
  binding.revoke();
  if (nic_ != nullptr || Directory::slot_of(binding.token) == 0) return;
  end_peers_leases(*exports_->directory(), binding.token);
  const std::lock_guard lock(mutex_);
  exports_->free_slot_of(binding.token);
}

// A VMM binding that has lost only some chunks may still carry transfers, so a few of those stay.
void Registry::unbind_dead(Lock& lock, Registration& registration) {
  auto& bindings = registration.bindings_;
  std::size_t stale = 0;
  for (std::size_t i = bindings.size(); i-- > 0;) {
    Binding& binding = *bindings[i];
    if (binding.is_current(binding.range) || (!binding.is_dead() && ++stale <= kMaxStaleBindings)) continue;
    unpublish(bindings[i]);
    lock.dropped.push_back(std::move(bindings[i]));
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

// A registration or a peer's mapping keeps GPU memory alive after the application has freed it.
void Registry::start_sweeping() {
  if (sweeper_ || sweep_seconds_ == 0) return;
  const auto interval = nic_ != nullptr ? std::chrono::seconds(sweep_seconds_) : kExportSweepInterval;
  if (!sweeper_.emplace().start(interval, [this] { sweep(); })) sweeper_.reset();
}

}  // namespace skua::md
