#pragma once

#include <atomic>
#include <memory>

#include "base/ucx/domain.h"
#include "base/ucx/plugin.h"
#include "md/registry/registry.h"
#include "tl/wire/role.h"

namespace skua::wire {

// What the domains of all wires do alike: registration and keys.
class Domain : public ucx::Domain {
 public:
  // `nic` is null for a wire that stages everything.
  Domain(const Settings& settings, Role role, std::unique_ptr<md::Nic> nic = nullptr,
         md::CacheLimits limits = {});

  void describe(ucx::abi::DomainAttributes& attributes) const override;
  std::vector<ucx::TransportDevice> devices() const final { return listed_ = true, offered_devices(); }
  Result<uct_mem_h> register_memory(void* address, std::size_t length, std::uint64_t flags) override;
  Result<> deregister_memory(uct_mem_h handle, uct_completion_t* invalidated) override;
  Result<> pack_key(uct_mem_h handle, void* address, std::size_t length, void* packed) override;

  md::Registry& registry() { return registry_; }
  const md::Registry& registry() const { return registry_; }
  md::Nic* nic() const { return nic_.get(); }
  Role role() const { return role_; }
  bool carries_host() const { return role_ == Role::all; }

  // For a Plugin. A uct_rkey_t is a md::RemoteKey's bits.
  static Result<uct_rkey_t> unpack_key(const void* packed);
  static int compare_keys(uct_rkey_t left, uct_rkey_t right);

 private:
  virtual std::vector<ucx::TransportDevice> offered_devices() const = 0;

  Role role_;
  mutable std::atomic<bool> listed_ = false;
  std::unique_ptr<md::Nic> nic_;
  md::Registry registry_;
};

}  // namespace skua::wire
