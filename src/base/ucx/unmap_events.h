#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

// Host memory that leaves the process, as UCX's hooks report it. Without hooks UCP caches no registrations.
namespace skua::ucx {

// The host ranges that have been unmapped since the object was made or last asked.
class HostUnmaps {
 public:
  HostUnmaps();

  // False if there were too many to remember them all.
  bool for_each_new(const std::function<void(std::uintptr_t begin, std::uintptr_t end)>& visit);

 private:
  std::uint64_t seen_;
};

// Changes with each of those.
std::uint64_t count_unmaps();

// An unmapping that starts while the object lives, and overlaps its range, waits for it. That may be inside
// free(), so the holder must neither lock nor allocate.
class UnmapGuard {
 public:
  UnmapGuard(std::uintptr_t begin, std::uintptr_t end);
  UnmapGuard(const UnmapGuard&) = delete;
  UnmapGuard& operator=(const UnmapGuard&) = delete;
  ~UnmapGuard();

 private:
  std::size_t slot_;
};

// Drops a live range from UCP's registration cache. Those who hold a registration of it keep theirs.
void uncache(void* address, std::size_t length);

}  // namespace skua::ucx
