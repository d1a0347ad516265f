#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tl/rc/device.h"
#include "tl/rc/format.h"
#include "tl/rc/settings.h"

namespace skua::rc {

// An active port, with the address that was chosen for it. It never changes, so any thread may use it.
class Port {
 public:
  // As UCX names them: "mlx5_0:1".
  static std::vector<std::string> usable_names(Device& device);
  static Result<Port> open(Device& device, const std::string& name, const Options& options);

  Device& device() const { return *device_; }
  const Options& options() const { return options_; }
  std::uint8_t number() const { return number_; }
  std::uint16_t partition_index() const { return partition_index_; }
  unsigned network_interface() const { return network_interface_; }  // 0 unless it is RoCE v2
  const PortAddress& address() const { return address_; }
  ibv_mtu mtu() const { return attributes_.active_mtu; }
  std::size_t max_message() const { return attributes_.max_msg_sz; }
  double bandwidth() const;
  double latency() const;

  Result<ibv_ah_attr> path_to(const PortAddress& peer) const;

  // `error`, with both ends' addresses.
  Error between(const PortAddress& peer, const Error& error) const;

 private:
  Port(Device& device, std::uint8_t number) : device_(&device), number_(number) {}

  std::string name() const;
  Result<> query();
  Result<std::vector<host::Gid>> read_gids() const;
  Result<> choose_address();
  Result<> choose_partition();

  Device* device_;
  std::uint8_t number_;
  std::uint16_t partition_index_ = 0;
  unsigned network_interface_ = 0;
  Options options_{};
  ibv_port_attr attributes_{};
  PortAddress address_;
};

}  // namespace skua::rc
