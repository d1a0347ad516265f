#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "md/registry/directory.h"

namespace skua::md {

// An allocation as its owner hands it to a peer that wants to map it.
struct Export {
  Range range;
  Directory::Region region;
  SharedHandle handle;
};

// The same for a peer in the owner's process, which needs no mapping.
struct OwnExport {
  Allocation allocation;
  std::shared_ptr<AllocationLeases> leases;
};

// The owner's side of a Directory. The registry's mutex guards it.
class Exports {
 public:
  explicit Exports(std::shared_ptr<Directory> directory) : directory_(std::move(directory)) {}

  const std::shared_ptr<Directory>& directory() const { return directory_; }

  // Gives the binding's token. Where slots have run out, peers ask before each use of the key.
  std::uint64_t add_key(const Binding& binding);

  // Once the key's leases have ended.
  void free_slot_of(std::uint64_t token) { keys_.give_back(Directory::slot_of(token)); }

  bool has_region(const Allocation& allocation) const;
  Result<Directory::Region> add_region(const Allocation& allocation);

  // Tells peers to unmap the regions within `range`: all of them, or those whose memory has been freed.
  // False if there were none.
  bool drop_regions(Range range, bool only_freed);

 private:
  class Slots {
   public:
    std::uint32_t take();
    void give_back(std::size_t slot);

   private:
    std::vector<std::uint32_t> free_;
    std::uint32_t used_ = 1;
  };

  struct Exported {
    Allocation allocation;
    Directory::Region region;
  };

  std::shared_ptr<Directory> directory_;
  Slots keys_;
  Slots region_slots_;
  std::map<std::uintptr_t, Exported> regions_;  // by their ends; they never overlap
};

}  // namespace skua::md
