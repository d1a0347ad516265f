#pragma once

#include <cstdint>
#include <memory>

#include "md/gpu/runtime.h"
#include "md/registry/lease.h"
#include "md/registry/range.h"

namespace skua::md {

// The leases on one GPU allocation, whichever keys they came by. Its free waits for them: most frees do not
// wait for copies, and a copy on freed memory ends the process or its context. Any thread may call.
class AllocationLeases {
 public:
  static std::shared_ptr<AllocationLeases> of(const Allocation& allocation);

  // Before a free: waits for the leases on the allocation that starts there, and on all others within the
  // range. No more are given. The result spans those allocations.
  static Range end_within(Range freed);

  explicit AllocationLeases(const Allocation& allocation);
  AllocationLeases(const AllocationLeases&) = delete;
  AllocationLeases& operator=(const AllocationLeases&) = delete;
  ~AllocationLeases();

  // The allocation is still there. The driver is asked too, since a free may go unseen.
  bool is_live() const {
    return leases_.is_open(1) && runtime_.allocation_id(reinterpret_cast<const void*>(base_)) == id_;
  }

  bool acquire() { return is_live() && leases_.acquire(1); }
  void release() { leases_.release(1); }

 private:
  Runtime& runtime_;
  std::uintptr_t base_;
  std::uint64_t id_;
  Leases leases_{};
};

}  // namespace skua::md
