#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/ucx/plugin.h"

// Which traffic a wire's domain takes, and what its interface must show UCP to get exactly that.
namespace skua::wire {

class Domain;

enum class Role : std::uint8_t {
  all,    // the transport list names the wire, or a program opens it through UCT
  gpu,    // GPU memory on both sides; it registers no host memory, so UCP ranks it apart from stock's lanes
  mixed,  // a second domain beside that one, for puts and gets between host and GPU memory
};

// ucx::load() for a wire.
ucs_status_t load(const ucx::Plugin& plugin) noexcept;

// Role::all or Role::gpu, for the domain that this thread is opening. To be asked once for each opening.
Role role_of(const std::string& domain_name);

// Whether UCX_TLS names `transport`, in the environment or a configuration file. For messages only.
bool is_named(std::string_view transport);

// Under skua_run: has UCX's own verbs domains leave GPU memory to `transport`, unless a setting says
// otherwise. A registration that they refuse would fail ucp_mem_map. To be called before UCP opens its
// domains.
void take_gpus_from_stock_verbs(std::string_view transport);

// One interface's offer to UCP's lane selection.
class Offer {
 public:
  Offer(const Domain& domain, const uct_iface_params_t& parameters);

  Role role() const { return role_; }

  // Takes from all that the wire can do whatever would draw traffic of another role.
  void narrow(uct_iface_attr_t& attributes) const;

  // Whether a protocol may use the lane between these memory types.
  bool serves(const ucx::CostQuestion& question) const;

 private:
  void narrow_mixed(uct_iface_attr_t& attributes) const;

  Role role_;
  bool joins_host_lanes_ = false;
  bool serves_host_atomics_ = false;
  bool wants_atomics_ = false;
};

// An interface's name carries its role, since UCP would pair a lane for GPU memory with a peer's mixed one.
std::uint64_t name_with_role(std::uint64_t random, Role role);
Result<> check_roles(std::uint64_t own_name, std::uint64_t peer_name);

constexpr bool is_gpu(ucs_memory_type_t type) {
  return type != UCS_MEMORY_TYPE_HOST && type != UCS_MEMORY_TYPE_UNKNOWN;
}

}  // namespace skua::wire
