#pragma once

#include <cstdint>

#include "base/verbs/port.h"

namespace skua::verbs {

// What the two ends of a reliable connection tell each other.
struct QueuePairAddress {
  std::uint32_t number = 0;
  std::uint32_t first_packet = 0;
  std::uint8_t mtu = 0;         // an ibv_mtu
  std::uint8_t read_depth = 0;  // reads that the other end may have in flight here

  bool operator==(const QueuePairAddress&) const = default;
};

// A reliable queue pair, and its way through the states.
class QueuePair {
 public:
  // Lowers `wanted.cap.max_inline_data` until the device takes it.
  Result<> open(const Port& port, ibv_qp_init_attr wanted);

  // It then receives, and serves the peer's reads and writes. Lowers the read depth in address(), as far as
  // 0, while the device has no responder slots left.
  Result<> connect(const QueuePairAddress& peer, const ibv_ah_attr& path);

  // `peer_depth` is the peer's read depth after its own connect().
  Result<> start_sending(unsigned peer_depth);

  // Every work request that is left then completes with an error.
  Result<> stop();

  ibv_qp* get() const { return qp_.get(); }
  const QueuePairAddress& address() const { return address_; }
  std::uint32_t max_inline() const { return max_inline_; }

 private:
  Result<> modify(ibv_qp_attr& attributes, ibv_qp_state state, int fields);
  Error explain_refusal(Error error) const;

  const Port* port_ = nullptr;
  QueuePairAddress address_;
  std::uint32_t max_inline_ = 0;
  Owned<ibv_qp> qp_;
};

}  // namespace skua::verbs
