#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "tl/shm/connection.h"
#include "tl/shm/listener.h"
#include "tl/wire/interface.h"

namespace skua::shm {

// A worker's end of skua_shm. It polls the rings that have had news lately and a doorbell for the rest, so
// an idle progress call costs the same with any number of peers.
class Interface final : public wire::Interface {
 public:
  static Result<std::unique_ptr<ucx::Interface>> open(const ucx::InterfaceArguments& arguments);
  Interface(const ucx::InterfaceArguments& arguments, wire::Events events);
  ~Interface() override;

  void describe(uct_iface_attr_t& attributes) const override;
  void estimate(const ucx::CostQuestion& question, ucx::Costs& costs) const override;
  std::size_t max_put_list() const override;
  void write_device_address(uct_device_addr_t* address) const override;
  void write_address(uct_iface_addr_t* address) const override;
  Result<> reaches(const ucx::PeerAddress& peer) const override;
  Result<std::unique_ptr<ucx::Endpoint>> connect(const ucx::PeerAddress& peer) override;
  bool flush_wire() override;

  Result<std::uint64_t> worker_at(const ucx::PeerAddress& peer) const;
  Result<Connection*> connection_to(std::uint64_t peer);

  // For connections.
  std::uint64_t name() const { return name_; }
  const Listener& listener() const { return listener_; }
  std::array<int, 3> shared_descriptors() const;
  Result<std::shared_ptr<Peer>> shared_by(std::uint64_t peer, std::span<const FileDescriptor> descriptors);
  void stop_offering(const Connection& connection);
  void poll_ring_of(Connection& connection);
  void tend_to(Connection& connection);

 private:
  unsigned progress() override { return finish_progress(poll()); }
  unsigned poll();
  bool prepare_to_sleep(unsigned events) override;

  Result<> open_shared();
  unsigned keep_time();
  Connection& adopt(std::unique_ptr<Connection> connection);
  void read_sockets_next();
  unsigned read_sockets();
  unsigned accept_one();
  void stop_polling_quiet_rings();
  void tend_connections();

  const wire::Offer offer_;
  const std::uint64_t name_;
  Listener listener_;
  FileDescriptor spare_;  // given up to say no when descriptors run out
  std::shared_ptr<Peer> own_;
  Doorbell* doorbell_ = nullptr;
  std::unordered_map<std::uint64_t, std::weak_ptr<Peer>> peers_;
  std::unordered_map<std::uint64_t, Connection*> outgoing_;  // by peer

  std::vector<std::unique_ptr<Connection>> connections_;  // by bell, with holes
  std::vector<std::uint32_t> free_bells_;
  std::vector<Connection*> polled_;
  std::vector<Connection*> tended_;

  unsigned polls_until_clock_ = 1;
  bool sockets_due_ = false;
  std::uint64_t now_ms_ = 0;
  std::uint64_t swept_at_ms_ = 0;
};

}  // namespace skua::shm
