#include "md/registry/binding.h"

#include <algorithm>
#include <thread>

#include "md/gpu/vendors.h"

namespace skua::md {
namespace {

const void* pointer(std::uintptr_t address) { return reinterpret_cast<const void*>(address); }

}  // namespace

Binding::Binding(Range wanted, Range limits, std::uint64_t rights) : range(wanted) {
  access.rights = rights;
  auto allocation = classify(pointer(wanted.begin));
  if (!allocation) return;

  access.allocation = *allocation;
  range.begin = std::max(limits.begin, allocation->base);
  // Only under VMM does a buffer go on in the next allocation.
  while (allocation) {
    range.end = std::min(limits.end, allocation->base + allocation->length);
    pieces_.push_back({{allocation->base, range.end}, allocation->id});
    access.allocation.rdma_capable &=
        allocation->rdma_capable && allocation->device == access.allocation.device;
    if (range.end >= wanted.end || allocation->kind != MemoryKind::vmm) break;
    allocation = allocation->runtime->classify(pointer(range.end));
  }
}

bool Binding::is_current(const Piece& piece) const {
  return access.allocation.runtime->allocation_id(pointer(piece.range.begin)) == piece.id;
}

bool Binding::is_current(Range part) const {
  auto piece =
      std::ranges::partition_point(pieces_, [&](const Piece& p) { return p.range.end <= part.begin; });
  for (; piece != pieces_.end() && piece->range.begin < part.end; ++piece) {
    if (!is_current(*piece)) return false;
  }
  return true;
}

bool Binding::is_dead() const {
  return is_gpu() && std::ranges::none_of(pieces_, [&](const Piece& piece) { return is_current(piece); });
}

void Binding::revoke() {
  revoked_ = true;
  while (host_copies_ != 0) std::this_thread::yield();
}

}  // namespace skua::md
