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
#include "tl/wire/interface.h"

namespace skua::rc {

// One worker's use of one port, its home. Its connections borrow the worker's other ports while that one is
// lost.
class Interface final : public wire::Interface {
 public:
  // One that `stands_back` leaves all that it can to stock transports, and never fails a worker.
  static Result<std::unique_ptr<ucx::Interface>> open(const ucx::InterfaceArguments& arguments,
                                                      Device& device, bool stands_back);
  Interface(const ucx::InterfaceArguments& arguments, wire::Events events, Device& device,
            const verbs::Port& port, bool stands_back);
  ~Interface() override;

  void describe(uct_iface_attr_t& attributes) const override;
  void estimate(const ucx::CostQuestion& question, ucx::Costs& costs) const override;
  void write_device_address(uct_device_addr_t* address) const override;
  void write_address(uct_iface_addr_t* address) const override;
  Result<> reaches(const ucx::PeerAddress& peer) const override;
  Result<std::unique_ptr<ucx::Endpoint>> connect(const ucx::PeerAddress& peer) override;
  bool flush_wire() override;
  bool is_writing() const override;
  ucs_status_t fence() override;

  Device& device() const { return device_; }
  const verbs::Port& port() const { return port_; }
  std::size_t max_transfer() const { return max_transfer_; }
  bool is_inherited() const { return mark_.inherited(); }
  Result<Peer> read_address(const ucx::PeerAddress& peer) const;

  // Null while the last one to that peer is being released.
  Connection* connection_to(const Peer& peer, unsigned flow);

  // For connections and channels.
  ConnectionManager& manager() const { return *manager_; }
  OperationPool& operations() { return operations_; }
  SendBuffers& send_buffers() { return send_buffers_; }
  void schedule(Connection& connection);           // for Connection::advance()
  void await_room(Connection& connection);         // the same, but no reason to stay awake
  void close(std::unique_ptr<Channel> responder);  // once the GPU has stopped copying for it
  void forget(QueuePair& pair);
  void note_path(const std::optional<RailPath>& old, const RailPath& way, const std::string& cause);
  void await_fence(Channel& channel) { unfenced_.push_back(&channel); }
  void forget_fence(Channel& channel) { std::erase(unfenced_, &channel); }

 private:
  static constexpr int kBatch = 16;

  unsigned progress() override;
  bool prepare_to_sleep(unsigned events) override;

  Result<> start();
  Result<transfer::WirePool> open_pool();
  Connection& connection_with(std::uint64_t id);
  Result<> use(Queues& queues, bool is_home);
  QueuePair* find(Queues& queues, std::uint32_t number);
  [[gnu::noinline]] unsigned progress_slowly();
  unsigned poll(Queues& queues, bool to_the_end);
  [[gnu::noinline]] unsigned handle_batch(Queues& queues, int count);
  bool deliver_at_once(const Queues& queues, const ibv_wc& completion);
  [[gnu::noinline]] void handle(Queues& queues, const ibv_wc& completion);
  [[gnu::noinline]] void refill(QueuePair& pair);
  [[gnu::noinline]] void lose(const Queues& queues, const Error& error);
  void take_events();
  unsigned handle(ConnectionEvent& event);
  void tick();

  Queues* home_ = nullptr;  // null until there is a connection
  ibv_cq* home_cq_ = nullptr;
  std::atomic<bool> has_deferred_work_ = true;  // events set it too; always set while home_ is null
  ProcessMark mark_;
  OperationPool operations_;

  Device& device_;
  const verbs::Port port_;
  const bool stands_back_;
  const wire::Offer offer_;
  const std::size_t max_transfer_;
  std::unique_ptr<RegisteredMemory> pool_region_;
  SendBuffers send_buffers_;
  ConnectionEvents connection_events_{has_deferred_work_};
  std::shared_ptr<ConnectionManager> manager_;  // null if it could not start, and we stand back
  InterfaceAddress address_;

  std::vector<Queues*> queues_;  // one for each rail that has been used
  std::unordered_map<std::uint64_t, std::unique_ptr<Connection>> connections_;  // by id, as are the next two
  std::unordered_set<std::uint64_t> scheduled_;
  std::unordered_set<std::uint64_t> awaiting_room_;
  std::vector<ConnectionEvent> deferred_events_;
  std::vector<std::unique_ptr<Channel>> closing_;
  std::vector<Channel*> unfenced_;                 // have accessed remote memory since the last fence
  std::unordered_set<std::uint64_t> released_by_;  // workers, since the last tick
  int ticks_to_keepalive_ = 0;                     // 0 while none is due
  bool loss_logged_ = false;
  std::array<ibv_wc, kBatch> batch_{};
};

}  // namespace skua::rc
