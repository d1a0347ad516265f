#pragma once

#include <cstddef>
#include <cstdint>

#include "md/gpu/copy_scheduler.h"
#include "md/registry/imports.h"
#include "tl/transfer/host_pool.h"

namespace skua::transfer {

class Link;
struct Fragment;

// The Initiator or the Responder, as the engine hands them back their fragments.
class Role {
 public:
  virtual ~Role() = default;

  // Gives the fragment to its link's wire. False if there is no room now.
  virtual bool post(Fragment& fragment) = 0;
  virtual void copied(Fragment& fragment) = 0;
  virtual void moved(Fragment& fragment) = 0;
};

// A range that is under way between a buffer of this process and a pool, a wire or a peer's mapped memory.
// A wire sees it only as a ticket.
struct Fragment : md::CopyJob {
  bool acquire() override;
  bool release() override;

  // For a copy between host memory and a pool.
  void copy_on_host(HostPool& pool, std::size_t offset) const;

  // Gives back the block and the import.
  void drop_resources();

  Role* role = nullptr;
  Link* link = nullptr;        // null while it is idle
  bool sends = false;          // the bytes leave this side
  std::uintptr_t address = 0;  // in this side's buffer
  std::size_t length = 0;
  PoolBudget::Block block;

  md::Import* import = nullptr;  // the peer's memory that it copies to or from
  std::uint64_t import_token = 0;
};

}  // namespace skua::transfer
