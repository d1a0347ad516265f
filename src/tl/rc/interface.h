#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "tl/rc/connection.h"
#include "tl/rc/ip_routes.h"
#include "tl/rc/switchboard.h"
#include "tl/wire/interface.h"

namespace skua::rc {

// One worker's use of one port.
class Interface final : public wire::Interface {
 public:
  struct Peer {
    PortAddress port;
    InterfaceAddress interface;
  };

  // One that `stands_back` leaves all that it can to stock transports, and never fails a worker.
  static Result<std::unique_ptr<ucx::Interface>> open(const ucx::InterfaceArguments& arguments,
                                                      Device& device, bool stands_back);
  Interface(const ucx::InterfaceArguments& arguments, wire::Events events, const Port& port,
            bool stands_back);
  ~Interface() override;

  void describe(uct_iface_attr_t& attributes) const override;
  void estimate(const ucx::CostQuestion& question, ucx::Costs& costs) const override;
  void write_device_address(uct_device_addr_t* address) const override;
  void write_address(uct_iface_addr_t* address) const override;
  Result<> reaches(const ucx::PeerAddress& peer) const override;
  Result<std::unique_ptr<ucx::Endpoint>> connect(const ucx::PeerAddress& peer) override;
  ucs_status_t flush(unsigned flags) override;
  ucs_status_t fence() override;

  const Port& port() const { return port_; }
  std::size_t max_transfer() const { return max_transfer_; }
  bool is_inherited() const { return mark_.inherited(); }
  Result<Peer> read_address(const ucx::PeerAddress& peer) const;

  // For connections. One that cannot call has failed.
  void call(Connection& connection, const InterfaceAddress& peer);
  void disconnect(Connection& connection, Owned<ibv_qp> qp, ucs_status_t fault);
  void retire(Connection& incoming, const Error& error);
  void await_fence(Connection& connection) { unfenced_.push_back(&connection); }
  Recycler<Operation>& operations() { return operations_; }

 private:
  static constexpr int kBatch = 16;

  unsigned progress() override;
  bool prepare_to_sleep(unsigned events) override;

  Result<> start();
  Result<> use(Queues& queues);
  Result<transfer::WirePool> open_pool();
  void enlist(Connection& connection, QueuePair pair);
  Connection* find(std::uint32_t qp);
  Connection* find_slowly(std::uint32_t qp);
  unsigned poll_completions();
  [[gnu::noinline]] unsigned poll_after_chores();
  [[gnu::noinline]] unsigned handle_batch(int count);
  [[gnu::noinline]] void fail_to_poll();
  void handle(const ibv_wc& completion);
  void handle_rare(const ibv_wc& completion, Connection* connection);
  void count_message(Connection& connection);
  [[gnu::noinline]] void grant(Connection& connection);
  [[gnu::noinline]] void refill();
  unsigned do_chores();
  unsigned read_news();
  void tick();
  void collect_completions();
  void fail_all(const Error& error);

  Queues* queues_ = nullptr;  // null until there is a connection
  ibv_cq* completions_ = nullptr;
  std::uint32_t recent_qp_ = 0;
  Connection* recent_ = nullptr;
  std::atomic<bool> has_chores_ = true;  // the switchboard sets it too; always set while there are no queues
  ProcessMark mark_;

  const Port port_;
  mutable IpRoutes ip_routes_;
  const bool stands_back_;
  const wire::Offer offer_;
  const std::size_t max_transfer_;
  Owned<ibv_mr> pool_region_;
  std::unique_ptr<Switchboard> switchboard_;  // null if it could not start, and we stand back
  Recycler<Operation> operations_;
  std::unordered_map<std::uint32_t, Connection*> connections_;  // by queue pair, as is the next
  std::unordered_map<std::uint32_t, std::unique_ptr<Connection>> incoming_;
  std::vector<Connection*> unfenced_;  // have accessed remote memory since the last fence
  std::vector<Connection*> owing_;     // a grant
  std::vector<News::Ending> endings_;
  std::vector<std::uint32_t> retired_;
  std::unordered_set<std::uint64_t> hung_up_;  // workers, since the last tick
  bool ticked_ = false;
  int ticks_to_roll_call_ = 0;  // 0 while none is due

  // Completions that are out of the queue and not yet handled. One whose queue pair is gone has qp_num 0.
  std::array<ibv_wc, kBatch> batch_{};
  std::vector<ibv_wc> backlog_;
};

}  // namespace skua::rc
