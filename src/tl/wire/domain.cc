#include "tl/wire/domain.h"

#include <unistd.h>

#include <array>

#include "base/ucx/unmap_events.h"
#include "md/gpu/vendor_table.h"

namespace skua::wire {
namespace {

// A mapping inherits the flags of the cached regions that it overlaps, but only a mapping asks for atomics.
bool is_user_mapping(std::uint64_t flags) {
  constexpr std::uint64_t kRemote = UCT_MD_MEM_ACCESS_REMOTE_PUT | UCT_MD_MEM_ACCESS_REMOTE_GET;
  return (flags & UCT_MD_MEM_ACCESS_REMOTE_ATOMIC) != 0 ||
         ((flags & kRemote) == kRemote && (flags & UCT_MD_MEM_FLAG_HIDE_ERRORS) == 0);
}

// ucp_mem_map() shares a cached registration with the rendezvous from the same buffer. Then the key outlives
// ucp_mem_unmap(), and a send to a dead peer never completes, since UCP waits for the registration to go.
void keep_apart_from_cache(void* address, std::size_t length, Role role) {
  if (role == Role::mixed) return;
  // Stock's verbs would register the range anew for each mapping, which takes milliseconds.
  static const bool has_verbs = access("/dev/infiniband", F_OK) == 0;
  static std::array<std::atomic<void*>, 1021> seen;
  const bool is_new =
      seen[reinterpret_cast<std::uintptr_t>(address) % seen.size()].exchange(address) != address;
  if (is_new || role == Role::all || !has_verbs) ucx::uncache(address, length);
}

}  // namespace

Domain::Domain(const Settings& settings, Role role, std::unique_ptr<md::Nic> nic, md::CacheLimits limits)
    : role_(role), nic_(std::move(nic)), registry_(settings, nic_.get(), limits) {}

void Domain::describe(ucx::abi::DomainAttributes& attributes) const {
  attributes.flags = UCT_MD_FLAG_REG | UCT_MD_FLAG_NEED_MEMH | UCT_MD_FLAG_NEED_RKEY;
  // Without these UCP gives the mixed domain a lane only where it gives cma one.
  if (role_ != Role::mixed) {
    attributes.flags |=
        UCT_MD_FLAG_INVALIDATE | ucx::abi::kDomainInvalidatesRma | ucx::abi::kDomainInvalidatesAtomics;
  }
  // UCP takes lanes for atomics only from domains that register or allocate host memory. It chooses lanes by
  // what it was told before it listed the devices, and asks again before it allocates.
  if (role_ == Role::gpu && !listed_) {
    attributes.flags |= UCT_MD_FLAG_ALLOC;
    attributes.alloc_mem_types = UCS_BIT(UCS_MEMORY_TYPE_HOST);
  }
  // Whichever GPUs this process has: both sides of a connection must choose their lanes alike.
  attributes.reg_mem_types =
      md::gpu_memory_types() | (role_ != Role::gpu ? UCS_BIT(UCS_MEMORY_TYPE_HOST) : 0);
  attributes.cache_mem_types = attributes.reg_mem_types;
  attributes.access_mem_types = UCS_BIT(UCS_MEMORY_TYPE_HOST);
  attributes.rkey_packed_size = md::RemoteKey::kPackedSize;
  attributes.reg_cost = {nic_ != nullptr ? 16e-6 : 0.3e-6, nic_ != nullptr ? 0.06e-9 : 0};
}

Result<uct_mem_h> Domain::register_memory(void* address, std::size_t length, std::uint64_t flags) {
  const auto registration = registry_.add(address, length, flags);
  SKUA_TRY(registration);
  if (is_user_mapping(flags)) {
    keep_apart_from_cache(address, length, role_);
    // Only a mapping's peers come unasked, so other jobs are spared the hooks.
    if (md::Runtime* runtime = (*registration)->runtime()) runtime->hook_frees();
  }
  return static_cast<uct_mem_h>(*registration);
}

Result<> Domain::deregister_memory(uct_mem_h handle, uct_completion_t* invalidated) {
  registry_.remove(static_cast<md::Registration*>(handle), invalidated != nullptr);
  ucx::complete(invalidated, UCS_OK);
  return {};
}

Result<> Domain::pack_key(uct_mem_h handle, void* address, std::size_t length, void* packed) {
  const auto key = registry_.key(*static_cast<md::Registration*>(handle), address, length);
  SKUA_TRY(key);
  key->pack(static_cast<std::byte*>(packed));
  return {};
}

Result<uct_rkey_t> Domain::unpack_key(const void* packed) {
  const auto key = md::RemoteKey::unpack(static_cast<const std::byte*>(packed));
  SKUA_TRY(key);
  return key->bits();
}

int Domain::compare_keys(uct_rkey_t left, uct_rkey_t right) { return left < right ? -1 : int{left > right}; }

}  // namespace skua::wire
