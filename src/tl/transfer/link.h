#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/file_descriptor.h"
#include "base/queue.h"
#include "md/gpu/queueing_delay.h"
#include "tl/transfer/fragment.h"
#include "tl/transfer/message.h"

namespace skua::transfer {

struct Request;
struct Transfer;

// A wrong key, range or right is a mistake in a put or get, and nothing waits for those at the target.
constexpr bool is_users_mistake(ucs_status_t status) {
  return status == UCS_ERR_INVALID_ADDR || status == UCS_ERR_REJECTED;
}

// One endpoint's share of a link's transfers.
struct Origin {
  // The first failure since the last call.
  ucs_status_t take_error() { return std::exchange(error, UCS_OK); }

  std::size_t transfers = 0;  // unfinished
  std::size_t writes = 0;     // those of them that change the peer's memory
  std::uint64_t completed = 0;
  std::size_t copies = 0;  // that the scheduler has
  ucs_status_t error = UCS_OK;
  ucs_status_t lost_put = UCS_OK;  // of one that may have been a rendezvous's
};

// What a worker of this host shares with us.
struct LocalPeer {
  // Whether one of our GPUs can exchange bytes with one of the peer's.
  struct Pairing {
    const md::Runtime* runtime;
    int device;
    md::DeviceId peer_device;
    bool has_access;
    bool relays = true;
  };

  std::shared_ptr<HostPool> pool;
  std::shared_ptr<md::Directory> directory;
  bool is_this_process = false;
  std::vector<Pairing> pairings = {};
  md::QueueingDelay relay_delay{md::QueueingDelay::kHasDetour};  // of its half of a relay, as it reports
};

// What the engine keeps for each link.
struct LinkState {
  struct Outgoing {
    Queue<Transfer> unstarted;
    std::size_t transfers = 0;
    std::size_t requests = 0;  // fragments that the wire or the peer moves
    std::size_t host_pool_bytes = 0;
    std::size_t relay_pool_bytes = 0;
  };
  struct Incoming {
    Queue<Request> waiting;
    std::size_t requests = 0;
    std::size_t host_pool_bytes = 0;
    bool stopped = false;
  };
  // A link asks for one mapping at a time.
  struct MapRequest {
    std::uint64_t token;
    std::uintptr_t address;
    md::Allocation user;
    std::optional<Error> refusal = {};
  };

  Outgoing outgoing;
  Incoming incoming;
  Queue<Fragment> outbox;  // wait for room on the wire
  std::optional<Error> error_notice;
  std::optional<MapRequest> unanswered_map;
  std::vector<MapRequest> refused_maps;
  std::size_t copies = 0;
  bool scheduled = false;
};

// One end of a connection, as the engine uses it. A wire overrides send(), and either read() and write() or
// the calls for a peer on this host. None of them calls back into the engine.
class Link {
 public:
  static constexpr std::size_t kMaxTransfers = 4096;

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // For the peer's Engine::receive(), reliably and in order. False if there is no room now.
  virtual bool send(std::span<const std::byte> message) = 0;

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

  // Null until the peer has answered, and always across a network.
  virtual LocalPeer* local_peer() { return nullptr; }

  // As send(). The peer's take_descriptor() has `fd` once the message is there, unless it has run out.
  virtual bool send_with_descriptor(std::span<const std::byte> /*message*/, int /*fd*/) { return false; }
  virtual FileDescriptor take_descriptor() { return {}; }

  // The peer has failed to move a buffer of ours. If that was a rendezvous, UCP here waits for it for ever,
  // unless the endpoints to that peer fail: see wire::Interface::fail_endpoints_to().
  virtual void take_error_notice(const Error& /*error*/) {}

  // Some transfer that this side started has not completed.
  bool has_transfers() const { return state.outgoing.transfers != 0; }

  bool has_room_for(std::size_t transfers) const {
    return state.outgoing.transfers + transfers <= kMaxTransfers;
  }

  // The peer may still write to a pool of ours.
  bool has_fragments() const { return state.outgoing.requests != 0; }

  // Engine::abandon() would have to wait for the GPU.
  bool is_copying() const { return state.copies != 0; }

  LinkState state;
};

}  // namespace skua::transfer
