#pragma once

#include <optional>
#include <vector>

#include "perftest/link.h"
#include "perftest/meter.h"
#include "perftest/slots.h"

namespace skua::perftest {

// One side of one case: its buffers and keys, and the loops that move the messages. The two sides make
// the same calls in the same order.
class Exchange {
 public:
  Exchange(Link& link, const Case& setup, const Placement& placement);

  // Returns once every message has arrived, on both sides.
  void run(std::uint64_t iterations, Meter& meter);

  // Checks the guards and gives up the remote key, so that the peer may free its memory.
  void finish();

 private:
  struct Pending {
    Request request;
    std::uint64_t number = 0;  // an active message's header, which must outlive the send
  };

  struct Unmap {
    ucp_context_h context;
    void operator()(ucp_mem_h handle) const { ucp_mem_unmap(context, handle); }
  };

  void expose_memory();
  void import_key();
  void start(Pending& pending, std::uint64_t number);
  void complete(Pending& pending);
  void stream(std::uint64_t iterations, Meter& meter);
  void stream_in_checked_batches(std::uint64_t iterations, Meter& meter);
  void ping_pong(std::uint64_t iterations, Meter& meter);
  void send_hop(Pending& pending, std::uint64_t number);
  void receive_hop(std::uint64_t number);
  bool one_sided() const { return operation_ == Operation::put || operation_ == Operation::get; }
  bool polls_last_byte() const;

  Link& link_;
  Case setup_;
  Operation operation_;
  std::vector<Pending> window_;
  std::optional<Slots> outgoing_;  // the initiator's, which a get fills
  std::optional<Slots> incoming_;  // the target's
  std::unique_ptr<ucp_mem, Unmap> registration_;
  Owned<ucp_rkey_h, ucp_rkey_destroy> remote_key_;
  std::uint64_t remote_base_ = 0;
  std::uint64_t next_number_ = 0;
};

}  // namespace skua::perftest
