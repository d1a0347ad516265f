#pragma once

#include <uct/api/uct.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/queue.h"
#include "md/registry/binding.h"
#include "md/registry/remote_key.h"
#include "tl/transfer/copier.h"
#include "tl/transfer/message.h"

namespace skua::transfer {

class Link;

// A put or a get that this side has started.
struct Transfer {
  Transfer* next = nullptr;
  Link* link = nullptr;
  bool is_put = false;
  std::uintptr_t local = 0;
  md::Access access = {};
  std::uint64_t remote = 0;
  md::RemoteKey key{0};
  std::size_t length = 0;
  uct_completion_t* completion = nullptr;
  uct_unpack_callback_t unpack = nullptr;  // takes the bytes of a get, in place of `local`
  void* unpack_argument = nullptr;

  std::size_t fragment_size = 0;
  std::size_t started = 0;    // bytes that have become fragments
  std::size_t fragments = 0;  // unfinished
  ucs_status_t status = UCS_OK;
};

// A part of one of our transfers, or a peer's request. A wire sees it only as a ticket.
struct Fragment : CopyJob {
  enum class Step : std::uint8_t {
    idle,
    filling,   // a copy into the pool runs
    queued,    // waits for room on the wire
    moving,    // the wire reads or writes it
    asked,     // waits for the peer's reply
    emptying,  // a copy out of the pool runs
    starved,   // a request that waits for room in the pool
    replying,  // a reply that waits for room on the wire
  };

  Step step = Step::idle;
  std::uint32_t index = 0;  // our tag for it
  Link* link = nullptr;
  bool sends = false;          // the bytes leave this side
  std::uintptr_t address = 0;  // in this side's buffer
  std::size_t length = 0;
  Pool* pool = nullptr;  // null where the wire reaches the buffer itself
  std::size_t offset = 0;

  Transfer* transfer = nullptr;  // null for a request, and once the transfer is cancelled

  bool is_request = false;
  Message request;
  std::shared_ptr<md::Binding> binding;
  std::string cause;
};

// One end of a connection, as the engine uses it. A wire overrides send(), and either peer_pool() or read()
// and write(). None of them calls back into the engine.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // For the peer's Engine::receive(), reliably and in order. False if there is no room now.
  virtual bool send(std::span<const std::byte> message) = 0;

  virtual Pool* peer_pool() { return nullptr; }

  // Each ends in Engine::moved(ticket), unless the link fails. False if there is no room now. A write has
  // ended when its bytes are in place, for which `flush` says that the wire must read behind it.
  virtual bool read(WireAddress /*local*/, WireAddress /*remote*/, std::size_t /*length*/,
                    Fragment& /*ticket*/) {
    return false;
  }
  virtual bool write(WireAddress /*local*/, WireAddress /*remote*/, std::size_t /*length*/, bool /*flush*/,
                     Fragment& /*ticket*/) {
    return false;
  }

  // The peer has failed to move a buffer of ours. If that was a rendezvous, UCP here waits for it for ever,
  // unless the endpoints to that peer fail: see wire::Interface::fail_endpoints_to().
  virtual void peer_complained(const Error& /*error*/) {}

  // Some transfer that this side started has not completed.
  bool has_transfers() const { return transfers_ != 0; }

  // The peer may still write to our pool.
  bool has_fragments() const { return fragments_ != 0; }

  // The error of a transfer that had no completion to report it to, once.
  ucs_status_t take_unreported_error() { return std::exchange(unreported_, UCS_OK); }

 private:
  friend class Engine;
  friend class Initiator;
  friend class Target;
  friend struct Workshop;

  bool send_message(const Message& message) {
    std::array<std::byte, kMaxMessageSize> bytes;
    return send({bytes.data(), encode(message, bytes)});
  }

  Queue<Transfer> unstarted_;
  Queue<Fragment> outbox_;
  std::size_t transfers_ = 0;
  std::size_t fragments_ = 0;
  std::size_t pool_bytes_ = 0;
  std::size_t requests_ = 0;        // of the peer
  std::optional<Error> complaint_;  // not sent yet
  bool scheduled_ = false;
  ucs_status_t unreported_ = UCS_OK;
};

}  // namespace skua::transfer
