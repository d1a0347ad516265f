#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/verbs/port.h"
#include "tl/rc/device.h"
#include "tl/rc/format.h"

namespace skua::rc {

// The unreliable queue pair that carries handshakes. For one thread at a time.
class Datagrams {
 public:
  explicit Datagrams(const verbs::Port& port) : port_(port) {}

  Result<> open(Device& device);
  std::uint32_t number() const { return qp_->qp_num; }

  // Readable when receive() may have something.
  int fd() const { return arrivals_.fd(); }

  // May lose the handshake, as the network may.
  void send(const std::shared_ptr<ibv_ah>& to, std::uint32_t qp, const Handshake& handshake);

  bool is_full() const { return sent_ - reaped_ == kSendSlots; }

  // Gives the last handshakes a moment to leave.
  void finish_sending();

  // Leaves out what is no handshake.
  std::vector<Handshake> receive();

  // Something has failed, and nothing may arrive until receive() has been called again.
  bool is_broken() const { return broken_; }

 private:
  static constexpr std::size_t kSendSlots = 64;
  static constexpr std::size_t kReceiveSlots = 128;

  Result<> start();
  Result<> post_receive(std::size_t slot);
  void reap_sends();
  void note(const Result<>& outcome);
  ibv_sge slot_at(std::size_t slot, std::size_t length) const;

  const verbs::Port& port_;
  PinnedMemory slots_;
  std::array<std::shared_ptr<ibv_ah>, kSendSlots> sending_;
  verbs::SignallingQueue arrivals_;
  verbs::Owned<ibv_cq> departures_;
  verbs::Owned<ibv_qp> qp_;
  std::size_t sent_ = 0;
  std::size_t reaped_ = 0;
  bool broken_ = false;
};

}  // namespace skua::rc
