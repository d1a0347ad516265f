#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/ucx/unmap_events.h"
#include "md/gpu/runtime.h"
#include "md/registry/lease.h"
#include "md/registry/nic.h"

namespace skua::md {

struct Range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  std::size_t length() const { return end - begin; }
  bool holds(Range other) const {
    return begin <= other.begin && other.begin <= other.end && other.end <= end;
  }
  bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
  auto operator<=>(const Range&) const = default;
};

// What is wrong with a peer's use of `wanted`, under a key for `registered`.
Result<> check_access(Range registered, std::uint64_t rights, Range wanted, std::uint64_t right);
Error no_such_key();

// How this side reaches a buffer.
struct Access {
  Route route = Route::host;
  bool direct = false;    // the NIC reaches it with the two keys; otherwise it is copied through the pool
  bool by_chunk = false;  // not direct, but each part that lies in one VMM chunk is
  bool needs_flush = false;
  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  std::uint64_t rights = 0;
  Allocation allocation;  // without a runtime for host memory
  Range checked = {};     // around the buffer; this holds for all of it while that is in use
};

// A range, tied to the very allocations that lay behind it and to the route that was found for them.
class Binding {
 public:
  struct Chunk {
    Range range;
    std::unique_ptr<NicMemory> memory;
  };

  // Takes in the memory at `wanted`, as far as it is of one kind, and more of it up to `limits`.
  Binding(Range wanted, Range limits, std::uint64_t rights);

  // The same allocations still lie behind `part`.
  bool is_current(Range part) const;
  bool is_dead() const;

  // The part of the range that lies in one allocation with `address`.
  Range piece_at(std::uintptr_t address) const;
  bool is_gpu() const { return access.allocation.runtime != nullptr; }
  bool pins_gpu_memory() const { return is_gpu() && (access.direct || access.by_chunk); }

  // The registered chunks that end after `address`.
  std::span<const Chunk> chunks_from(std::uintptr_t address) const;

  // For a `part` of the range.
  Access access_to(Range part) const;

  // Whether host memory is still the mapping that was registered. UCP deregisters only some time after
  // the application has unmapped it.
  bool is_mapped(Range part);

  // A peer's request holds a lease while it copies. revoke() waits for those, and no more are given.
  bool acquire() { return leases_.acquire(1); }
  void release() { leases_.release(1); }
  void revoke() { leases_.end(); }

  Range range;
  Access access;
  std::vector<Chunk> chunks;     // what the NIC has registered: the whole range, unless access.by_chunk
  std::uint64_t token = 0;       // names it in peers' requests
  std::vector<Reason> reasons;   // why it is not direct; emptied once they are logged
  std::optional<Error> refusal;  // no allowed route works
  bool superseded = false;       // part of its memory is another allocation now, which peers have mapped
  bool lacked_room = false;      // a smaller range might be direct

 private:
  struct Piece {
    Range range;
    std::uint64_t id;
  };

  bool is_current(const Piece& piece) const;

  std::vector<Piece> pieces_;
  Leases leases_{};
  std::optional<ucx::HostUnmaps> unmaps_;
  std::vector<Range> holes_;  // of host memory
  bool missed_unmaps_ = false;
};

}  // namespace skua::md
