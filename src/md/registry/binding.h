#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "md/gpu/runtime.h"
#include "md/registry/nic.h"

namespace skua::md {

struct Range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  std::size_t length() const { return end - begin; }
  bool holds(Range other) const {
    return begin <= other.begin && other.begin <= other.end && other.end <= end;
  }
  auto operator<=>(const Range&) const = default;
};

// How this side reaches a buffer.
struct Access {
  Route route = Route::host;
  bool direct = false;  // the NIC reaches it with the two keys; otherwise it is copied through the pool
  bool needs_flush = false;
  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  std::uint64_t rights = 0;
  Allocation allocation;  // without a runtime for host memory
};

// A range, tied to the very allocations that lay behind it and to the route that was found for them.
class Binding {
 public:
  // Takes in the memory at `wanted`, as far as it is of one kind, and more of it up to `limits`.
  Binding(Range wanted, Range limits, std::uint64_t rights);

  // The same allocations still lie behind `part`.
  bool is_current(Range part) const;
  bool is_dead() const;
  bool is_gpu() const { return access.allocation.runtime != nullptr; }

  // Peers' requests stop here. Waits for the host copies that other threads are making for them.
  void revoke();
  bool revoked() const { return revoked_.load(); }

  // Runs `copy`, unless the binding is revoked.
  template <class Copy>
  bool while_live(Copy copy) {
    ++host_copies_;
    const bool live = !revoked();
    if (live) copy();
    --host_copies_;
    return live;
  }

  Range range;
  Access access;
  std::unique_ptr<NicMemory> nic_memory;
  std::uint64_t token = 0;       // names it in peers' requests, where it is not direct
  std::vector<Reason> reasons;   // why it is not direct; emptied once they are logged
  std::optional<Error> refusal;  // no allowed route works
  bool lacked_room = false;      // a smaller range might be direct

 private:
  struct Piece {
    Range range;
    std::uint64_t id;
  };

  bool is_current(const Piece& piece) const;

  std::vector<Piece> pieces_;
  std::atomic<bool> revoked_ = false;
  std::atomic<int> host_copies_ = 0;
};

}  // namespace skua::md
