#pragma once

#include <cstdint>

#include "md/registry/imports.h"
#include "tl/transfer/choose_path.h"
#include "tl/transfer/resources.h"

namespace skua::transfer {

// Reaches the GPU memory of peers on this host: their buffers on the ipc route, and their relay pools.
class PeerMapper {
 public:
  explicit PeerMapper(Resources& resources)
      : resources_(resources), imports_(resources.registry.settings().ipc_mappings) {}

  // What the peer's directory has against using `token` so.
  static Result<> check_key(const LocalPeer& peer, std::uint64_t token, md::Range range, std::uint64_t right);

  // Of ipc and relay, between `user` and the GPU buffer of a key that has passed that check.
  Paths possible_paths(LocalPeer& peer, const md::Allocation& user, std::uint64_t token);
  void stop_relaying(LocalPeer& peer, const md::Allocation& user, std::uint64_t token);

  // Whether the two ends are on one GPU, and their copies then need a time slice each.
  enum class Sharing : std::uint8_t { none, side_by_side, time_sliced };
  static Sharing sharing_with(const LocalPeer& peer, const md::Allocation& user, std::uint64_t token);

  // The mapping of the peer's allocation at `address`, or null until the peer has sent its handle.
  Result<md::Import*> locate(Link& link, const md::Allocation& user, std::uint64_t token,
                             std::uintptr_t address);
  Result<> take_mapping(Link& link, const Message& answer);

  // Between the fragment's buffer and `remote`, which lies in `import`.
  Result<> start_copy(Fragment& fragment, const md::Allocation& user, md::Import& import, std::uint64_t token,
                      std::uintptr_t remote);

  md::Imports& imports() { return imports_; }

 private:
  LocalPeer::Pairing& pairing(LocalPeer& peer, const md::Allocation& user, const md::Directory::Key& key);
  void announce_refusal(const Error& error);

  Resources& resources_;
  md::Imports imports_;
};

}  // namespace skua::transfer
