#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>

#include "md/registry/registry.h"
#include "tl/rc/operation.h"

// A buffer whose VMM chunks are registered one by one has a NIC key for each. Its remote key is a token, for
// which an endpoint asks the owner once. The request is the token and an address. The reply is where the
// chunk at that address begins, and then the end and the key of each of the next few chunks.
namespace skua::rc {

// The reply is empty for a token or an address that is not live.
void list_chunks(md::Registry& registry, std::span<const std::byte> request, Operation& reply);

// What one endpoint has been told.
class ChunkKeys {
 public:
  struct Chunk {
    std::uint64_t end;
    md::RemoteKey key;  // not direct where the peer has refused: its responder then says why
  };

  std::optional<Chunk> find(md::RemoteKey buffer, std::uint64_t address) const;

  // One request at a time.
  bool is_asking() const { return asked_.has_value(); }
  void ask(md::RemoteKey buffer, std::uint64_t address, Operation& request);
  void take(std::span<const std::byte> reply);

 private:
  using Place = std::pair<std::uint64_t, std::uint64_t>;  // a remote key's bits, and an address

  std::map<Place, Chunk, std::greater<>> chunks_;
  std::optional<Place> asked_;
};

}  // namespace skua::rc
