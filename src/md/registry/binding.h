#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/ucx/unmap_events.h"
#include "md/gpu/runtime.h"
#include "md/registry/allocation_leases.h"
#include "md/registry/nic.h"
#include "md/registry/range.h"

namespace skua::md {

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

  // A peer's request holds a lease on its `part` while it copies. revoke() waits for those, and no more are
  // given. So does a free of the GPU memory.
  bool acquire(Range part);
  void release(Range part);
  void revoke() { leases_.end(1); }

  // For an `address` in GPU memory.
  std::shared_ptr<AllocationLeases> leases_at(std::uintptr_t address) const;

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
    std::shared_ptr<AllocationLeases> leases;
  };

  // `part` overlaps the range.
  std::span<const Piece> pieces_of(Range part) const;

  std::vector<Piece> pieces_;
  Leases leases_{};
  std::optional<ucx::HostUnmaps> unmaps_;
  std::vector<Range> holes_;  // of host memory
  bool missed_unmaps_ = false;
};

}  // namespace skua::md
