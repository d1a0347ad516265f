#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

// Memory that leaves the process, as UCX's hooks report it. Without hooks UCP caches no registrations.
namespace skua::ucx {

using RangeListener = void (*)(std::uintptr_t begin, std::uintptr_t end);

// From now on, calls `listener` before GPU memory is freed. It may be called for live memory too.
void watch_gpu_frees(RangeListener listener);

// The host ranges that have been unmapped since the object was made or last asked.
class HostUnmaps {
 public:
  HostUnmaps();

  // False if there were too many to remember them all.
  bool for_each_new(const std::function<void(std::uintptr_t begin, std::uintptr_t end)>& visit);

 private:
  std::uint64_t seen_;
};

// Drops a live range from UCP's registration cache. Those who hold a registration of it keep theirs.
void uncache(void* address, std::size_t length);

}  // namespace skua::ucx
