#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "md/registry/exports.h"

namespace skua::md {

// A peer's allocation, mapped for one context of ours.
struct Import {
  // The owner still has the allocation.
  bool is_live() const { return own ? own->leases->is_live() : owner->is_live(region); }

  // The leases of a copy under the key `token`. release() is false if the owner has stopped waiting for them.
  bool acquire(std::uint64_t token) const {
    if (own ? !own->leases->acquire() : !owner->is_live(region)) return false;
    if (owner->key(token).leases.acquire(Directory::generation_of(token))) return true;
    if (own) own->leases->release();
    return false;
  }
  bool release(std::uint64_t token) const {
    const bool was_held = owner->key(token).leases.release(Directory::generation_of(token));
    if (own) own->leases->release();
    return was_held;
  }

  std::uintptr_t address_of(std::uintptr_t remote) const {
    return mapping != nullptr ? mapping->address + (remote - range.begin) : remote;
  }

  const Directory* owner = nullptr;
  Range range;
  Directory::Region region;
  std::unique_ptr<Mapping> mapping;
  std::optional<OwnExport> own;  // in place of a mapping, where the peer is in this process
  std::optional<Error> refusal;  // in place of either
  std::size_t users = 0;         // unfinished copies
  std::uint64_t last_used = 0;
};

// One worker's mappings of its peers' memory. Unmapping may wait for kernels, so it runs in the background.
class Imports {
 public:
  explicit Imports(std::size_t limit) : limit_(limit) {}

  // The live import that holds `remote`, or null.
  Import* find(const Directory& owner, const Allocation& user, std::uintptr_t remote);

  // A refusal by the driver is kept like a mapping, unless a later try may work: that is the error.
  Result<Import*> add(const Directory& owner, const Allocation& user, const Export& exported);
  Import& add_own(const Directory& owner, const Allocation& user, const OwnExport& exported);

  // Unmaps what its owners have freed, and all of `departed`'s, none of which is in use.
  void sweep(const Directory* departed = nullptr);
  bool empty() const { return live_.empty() && retired_.empty(); }

 private:
  using Place = std::tuple<const Directory*, const Runtime*, std::uint64_t, std::uintptr_t>;  // context, end
  using Table = std::map<Place, std::unique_ptr<Import>>;

  void make_room(const Directory& owner, const Allocation& user, Range range);
  Import& insert(const Allocation& user, std::unique_ptr<Import> import);
  Table::iterator retire(Table::iterator entry);

  std::size_t limit_;
  std::uint64_t uses_ = 0;
  Table live_;
  std::vector<std::unique_ptr<Import>> retired_;  // still in use
};

}  // namespace skua::md
