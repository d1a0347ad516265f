#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/verbs/address.h"
#include "base/verbs/device.h"

namespace skua::verbs {

// An active port, with the addresses that were chosen for it. It never changes, so any thread may use it.
class Port {
 public:
  // As UCX names them: "mlx5_0:1".
  static std::vector<std::string> usable_names(const Device& device);
  static Result<Port> open(const Device& device, const std::string& name, const Options& options);

  std::string name() const;
  const Device& device() const { return *device_; }
  const Options& options() const { return options_; }
  std::uint8_t number() const { return number_; }
  std::uint16_t partition_index() const { return partition_index_; }
  const PortAddress& address() const { return address_; }
  ibv_mtu mtu() const { return attributes_.active_mtu; }
  std::size_t max_message() const { return attributes_.max_msg_sz; }
  unsigned paths() const { return options_.paths; }
  double bandwidth() const;
  double latency() const;

  // Of one of the address's GIDs; 0 unless it is RoCE v2.
  unsigned network_interface(const host::GidAddress& gid) const;

  // Each `flow` below paths() gets its own UDP port, by which bonds and switches choose a link.
  Result<ibv_ah_attr> address_vector(const Path& path, unsigned flow = 0) const;

 private:
  struct Gid : host::Gid {
    unsigned network_interface = 0;
  };

  Port(const Device& device, std::uint8_t number) : device_(&device), number_(number) {}

  Result<> query();
  Result<std::vector<Gid>> read_gids() const;
  Result<> choose_gids();
  Result<> choose_partition();
  unsigned speed() const;
  unsigned usual_traffic_class() const;
  unsigned usual_paths() const;

  const Device* device_;
  std::uint8_t number_;
  std::uint16_t partition_index_ = 0;
  Options options_{};
  ibv_port_attr attributes_{};
  std::vector<Gid> gids_;
  PortAddress address_;
};

}  // namespace skua::verbs
