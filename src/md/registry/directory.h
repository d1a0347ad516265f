#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/settings.h"
#include "base/shared_memory.h"
#include "md/registry/binding.h"
#include "md/registry/lease.h"

namespace skua::md {

// What a registry shows the other processes of its host, so that they can check a key and keep a mapping
// without asking. A key that is open here and a live region that overlaps it are of the same allocation.
class Directory {
 public:
  static constexpr std::size_t kSlots = std::size_t{1} << 16;  // for keys, and as many for regions; 0 is none

  struct alignas(64) Key {
    Leases leases;  // closed where only the owner can say whether the key is good
    Range range;
    DeviceId device;
    std::uint32_t rights;
    std::uint8_t vendor;  // its ucs_memory_type_t
    bool shareable;
  };

  // An allocation that peers have mapped. It is live until its slot has another generation.
  struct Region {
    std::uint32_t slot = 0;
    std::uint32_t generation = 0;

    bool operator==(const Region&) const = default;
  };

  static Result<std::shared_ptr<Directory>> create(const Settings& settings);
  static Result<std::shared_ptr<Directory>> attach(const FileDescriptor& fd);
  explicit Directory(SharedMemory memory) : memory_(std::move(memory)) {}

  int fd() const { return memory_.fd(); }
  bool is_of_this_process() const;
  bool allows(Route route) const { return (layout().routes >> static_cast<unsigned>(route) & 1U) != 0; }

  // A token names its key's slot and generation.
  static std::uint64_t make_token(std::size_t slot);
  static std::size_t slot_of(std::uint64_t token) { return token % kSlots; }
  static std::uint32_t generation_of(std::uint64_t token) {
    return static_cast<std::uint32_t>(token / kSlots);
  }
  Key& key(std::uint64_t token) const { return layout().keys[slot_of(token)]; }
  bool is_deregistered(std::uint64_t token) const {
    return slot_of(token) != 0 && !key(token).leases.is_for(generation_of(token));
  }

  std::atomic<std::uint32_t>& generation_at(std::uint32_t slot) const {
    return layout().regions[slot % kSlots];
  }
  bool is_live(Region region) const { return generation_at(region.slot).load() == region.generation; }

 private:
  struct Layout {
    std::uint64_t process;
    std::uint32_t routes;
    std::array<Key, kSlots> keys;
    std::array<std::atomic<std::uint32_t>, kSlots> regions;
  };
  static constexpr std::size_t kSize = (sizeof(Layout) / 65536 + 1) * 65536;

  Layout& layout() const { return *reinterpret_cast<Layout*>(memory_.bytes().data()); }

  SharedMemory memory_;
};

}  // namespace skua::md
