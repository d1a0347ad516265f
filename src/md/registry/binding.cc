#include "md/registry/binding.h"

#include <sys/mman.h>
#include <uct/api/uct.h>
#include <unistd.h>

#include <algorithm>

#include "md/gpu/vendors.h"

namespace skua::md {
namespace {

const void* pointer(std::uintptr_t address) { return reinterpret_cast<const void*>(address); }

}  // namespace

Result<> check_access(Range registered, std::uint64_t rights, Range wanted, std::uint64_t right) {
  if (!registered.holds(wanted)) {
    return fail(UCS_ERR_INVALID_ADDR, "{} bytes at {:#x} reach outside the key's registration",
                wanted.length(), wanted.begin);
  }
  if ((rights & right) != 0) return {};
  return fail(UCS_ERR_REJECTED, "the buffer is not registered for remote {}",
              right == UCT_MD_MEM_ACCESS_REMOTE_PUT   ? "writes"
              : right == UCT_MD_MEM_ACCESS_REMOTE_GET ? "reads"
                                                      : "atomics");
}

Error no_such_key() { return fail(UCS_ERR_INVALID_ADDR, "the key names no live registration"); }

Binding::Binding(Range wanted, Range limits, std::uint64_t rights) : range(wanted) {
  access.rights = rights;
  leases_.open(1);
  auto allocation = classify(pointer(wanted.begin));
  if (!allocation) {
    unmaps_.emplace();
    return;
  }

  access.allocation = *allocation;
  range.begin = std::max(limits.begin, allocation->base);
  // Only under VMM does a buffer go on in the next allocation.
  while (allocation) {
    range.end = std::min(limits.end, allocation->base + allocation->length);
    pieces_.push_back({{allocation->base, range.end}, AllocationLeases::of(*allocation)});
    access.allocation.rdma_capable &=
        allocation->rdma_capable && allocation->device == access.allocation.device;
    if (range.end >= wanted.end || allocation->kind != MemoryKind::vmm) break;
    allocation = allocation->runtime->classify(pointer(range.end));
  }
}

inline std::span<const Binding::Piece> Binding::pieces_of(Range part) const {
  if (pieces_.size() == 1) return pieces_;  // all but VMM memory
  const auto first =
      std::ranges::partition_point(pieces_, [&](const Piece& p) { return p.range.end <= part.begin; });
  return {first,
          std::find_if(first, pieces_.end(), [&](const Piece& p) { return p.range.begin >= part.end; })};
}

bool Binding::is_current(Range part) const {
  return std::ranges::all_of(pieces_of(part), [](const Piece& piece) { return piece.leases->is_live(); });
}

bool Binding::acquire(Range part) {
  if (!leases_.acquire(1)) return false;
  const auto pieces = pieces_of(part);
  const auto refused = std::ranges::find_if(pieces, [](const Piece& p) { return !p.leases->acquire(); });
  if (refused == pieces.end()) return true;
  std::for_each(pieces.begin(), refused, [](const Piece& piece) { piece.leases->release(); });
  leases_.release(1);
  return false;
}

void Binding::release(Range part) {
  for (const Piece& piece : pieces_of(part)) piece.leases->release();
  leases_.release(1);
}

std::shared_ptr<AllocationLeases> Binding::leases_at(std::uintptr_t address) const {
  return pieces_of({address, address + 1}).front().leases;
}

Range Binding::piece_at(std::uintptr_t address) const {
  const auto pieces = pieces_of({address, address + 1});
  if (pieces.empty()) return range;
  return {std::max(range.begin, pieces.front().range.begin), pieces.front().range.end};
}

std::span<const Binding::Chunk> Binding::chunks_from(std::uintptr_t address) const {
  return {std::ranges::partition_point(chunks, [&](const Chunk& c) { return c.range.end <= address; }),
          chunks.end()};
}

Access Binding::access_to(Range part) const {
  Access found = access;
  found.checked = piece_at(part.begin);
  if (!access.by_chunk) return found;
  const auto rest = chunks_from(part.begin);
  if (rest.empty() || !rest.front().range.holds(part)) {
    found.route = Route::staged;
    return found;
  }
  found.direct = true;
  found.by_chunk = false;
  found.local_key = rest.front().memory->local_key;
  found.remote_key = rest.front().memory->remote_key;
  return found;
}

bool Binding::is_dead() const {
  return is_gpu() &&
         std::ranges::none_of(pieces_, [](const Piece& piece) { return piece.leases->is_live(); });
}

bool Binding::is_mapped(Range part) {
  if (!unmaps_) return true;
  missed_unmaps_ |= !unmaps_->for_each_new([&](std::uintptr_t begin, std::uintptr_t end) {
    const Range hole{begin, end};
    const auto covers = [&](Range known) { return known.holds(hole); };
    if (range.overlaps(hole) && std::ranges::none_of(holes_, covers)) holes_.push_back(hole);
  });
  if (std::ranges::any_of(holes_, [&](Range hole) { return part.overlaps(hole); })) return false;
  if (!missed_unmaps_) return true;
  const std::uintptr_t first_page = part.begin - part.begin % getpagesize();
  return msync(reinterpret_cast<void*>(first_page), part.end - first_page, MS_ASYNC) == 0;
}

}  // namespace skua::md
