#include "base/ucx/unmap_events.h"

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

// The thread that is inside uncache().
std::atomic<std::thread::id> uncaching;

void log_unmap(ucm_event_type_t /*type*/, ucm_event_t* event, void* /*argument*/) {
  if (uncaching.load() == std::this_thread::get_id()) return;
  const std::uint64_t number = ++unmap_count;
  Unmap& entry = unmaps[number % unmaps.size()];
  entry.number = 0;
  entry.begin = reinterpret_cast<std::uintptr_t>(event->vm_unmapped.address);
  entry.end = entry.begin + event->vm_unmapped.size;
  entry.number = number;
}

}  // namespace

void watch_gpu_frees(RangeListener listener) {
  const auto tell = [](ucm_event_type_t /*type*/, ucm_event_t* event, void* argument) {
    const auto begin = reinterpret_cast<std::uintptr_t>(event->mem_type.address);
    reinterpret_cast<RangeListener>(argument)(begin, begin + event->mem_type.size);
  };
  ucm_set_event_handler(UCM_EVENT_MEM_TYPE_FREE | UCM_EVENT_FLAG_NO_INSTALL, 0, tell,
                        reinterpret_cast<void*>(listener));
}

HostUnmaps::HostUnmaps() {
  static std::once_flag once;
  std::call_once(once, ucm_set_event_handler, UCM_EVENT_VM_UNMAPPED | UCM_EVENT_FLAG_NO_INSTALL, 0, log_unmap,
                 nullptr);
  seen_ = unmap_count;
}

bool HostUnmaps::for_each_new(const std::function<void(std::uintptr_t, std::uintptr_t)>& visit) {
  for (const std::uint64_t last = unmap_count; seen_ < last; ++seen_) {
    const Unmap& entry = unmaps[(seen_ + 1) % unmaps.size()];
    const std::uint64_t number = entry.number;
    const std::uintptr_t begin = entry.begin;
    const std::uintptr_t end = entry.end;
    if (unmap_count - seen_ >= unmaps.size()) return seen_ = last, false;
    if (number != seen_ + 1) break;  // its hook has not returned, so the memory is still there
    visit(begin, end);
  }
  return true;
}

void uncache(void* address, std::size_t length) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  uncaching = std::this_thread::get_id();
  ucm_vm_munmap(address, length);
  uncaching = std::thread::id();
}

}  // namespace skua::ucx
