#include "base/ucx/unmap_events.h"

#include <pthread.h>
#include <ucm/api/ucm.h>

#include <array>
#include <atomic>
#include <mutex>
#include <thread>

namespace skua::ucx {
namespace {

// The hook runs inside free() and munmap(), so it can neither lock nor allocate: it writes to a ring.
struct Unmap {
  std::atomic<std::uint64_t> number;  // from 1; 0 while the entry is being written
  std::atomic<std::uintptr_t> begin;
  std::atomic<std::uintptr_t> end;
};
std::array<Unmap, 4096> unmaps;
std::atomic<std::uint64_t> unmap_count;

struct alignas(64) Guarded {
  std::atomic<std::uintptr_t> begin;  // 0 in a free slot
  std::atomic<std::uintptr_t> end;

  bool overlaps(std::uintptr_t from, std::uintptr_t to) const {
    const std::uintptr_t first = begin;
    return first != 0 && first < to && from < end;
  }
};
std::array<Guarded, 31> guarded;

// The thread that is inside uncache().
std::atomic<std::thread::id> uncaching;

void on_unmap(ucm_event_type_t /*type*/, ucm_event_t* event, void* /*argument*/) {
  if (uncaching.load() == std::this_thread::get_id()) return;
  const auto begin = reinterpret_cast<std::uintptr_t>(event->vm_unmapped.address);
  const std::uintptr_t end = begin + event->vm_unmapped.size;
  const std::uint64_t number = ++unmap_count;
  Unmap& entry = unmaps[number % unmaps.size()];
  entry.number = 0;
  entry.begin = begin;
  entry.end = end;
  entry.number = number;
  for (const Guarded& range : guarded) {
    while (range.overlaps(begin, end)) std::this_thread::yield();
  }
}

void start_watching() {
  ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED | UCM_EVENT_FLAG_NO_INSTALL, 0, on_unmap, nullptr);
  pthread_atfork(nullptr, nullptr, [] {
    for (Guarded& range : guarded) range.begin = 0;
  });
}

}  // namespace

HostUnmaps::HostUnmaps() {
  static std::once_flag once;
  std::call_once(once, start_watching);
  seen_ = unmap_count;
}

bool HostUnmaps::for_each_new(const std::function<void(std::uintptr_t, std::uintptr_t)>& visit) {
  for (const std::uint64_t last = unmap_count; seen_ < last;) {
    const Unmap& entry = unmaps[(seen_ + 1) % unmaps.size()];
    const std::uint64_t number = entry.number;
    const std::uintptr_t begin = entry.begin;
    const std::uintptr_t end = entry.end;
    if (unmap_count - seen_ >= unmaps.size()) return seen_ = last, false;
    if (number == seen_ + 1) {
      visit(begin, end);
      ++seen_;
    } else {
      std::this_thread::yield();  // its hook is still writing
    }
  }
  return true;
}

std::uint64_t count_unmaps() { return unmap_count; }

// By their stacks' addresses, threads tend to keep to slots of their own.
UnmapGuard::UnmapGuard(std::uintptr_t begin, std::uintptr_t end)
    : slot_((reinterpret_cast<std::uintptr_t>(this) >> 12) % guarded.size()) {
  for (std::uintptr_t none = 0; !guarded[slot_].begin.compare_exchange_strong(none, begin); none = 0)
    slot_ = (slot_ + 1) % guarded.size();
  guarded[slot_].end = end;
}

UnmapGuard::~UnmapGuard() { guarded[slot_].begin.store(0, std::memory_order_release); }

void uncache(void* address, std::size_t length) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  uncaching = std::this_thread::get_id();
  ucm_vm_munmap(address, length);
  uncaching = std::thread::id();
}

}  // namespace skua::ucx
