#pragma once

#include <cstddef>
#include <span>

#include "tl/transfer/initiator.h"
#include "tl/transfer/responder.h"

namespace skua::transfer {

struct LocalBuffer {
  std::uintptr_t address;
  std::size_t length;
  const md::Access& access;
};

// A peer's buffer, as one endpoint reaches it.
struct RemoteBuffer {
  Link& link;
  Origin& origin;
  std::uint64_t address;
  md::RemoteKey key;
};

// Carries the puts, gets and atomics that a wire cannot do by itself, and serves the peers' likewise. It
// belongs to one interface. Completions run only in progress(), cancel() and abandon(), and may call back in.
class Engine {
 public:
  Engine(md::Registry& registry, Counters& counters, PoolSource pool);

  // These return UCS_INPROGRESS, UCS_ERR_NO_RESOURCE, or an error that they have logged. `length` is not 0.
  ucs_status_t put(const LocalBuffer& from, const RemoteBuffer& to, uct_completion_t* completion);
  ucs_status_t get(const LocalBuffer& to, const RemoteBuffer& from, uct_completion_t* completion);

  // `result` is null, or has room for the word.
  ucs_status_t atomic(const Atomic& atomic, void* result, const RemoteBuffer& at,
                      uct_completion_t* completion);

  // For at most kMaxBuffered bytes of unregistered memory. put_packed returns the length, or a status.
  ssize_t put_packed(uct_pack_callback_t pack, void* argument, const RemoteBuffer& to);
  ucs_status_t get_unpacked(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                            const RemoteBuffer& from, uct_completion_t* completion);

  // For an operation that this side refuses before it reaches the engine.
  ucs_status_t refuse(Link& link, Origin& origin, const Error& error) {
    return initiator_.refuse(link, origin, error);
  }

  // A failure is kept by its origin for the next flush. That of an origin that has failed is kept here, for
  // the interface's.
  void keep_error(ucs_status_t status) { kept_error_ = status; }
  bool has_error() const { return kept_error_ != UCS_OK; }
  ucs_status_t take_error() { return std::exchange(kept_error_, UCS_OK); }

  // After an error the peer is not to be believed, and the wire ends the link.
  Result<> receive(Link& link, std::span<const std::byte> message);
  void moved(Fragment& ticket) { ticket.role->moved(ticket); }

  // Lets no further copy start: for one origin's transfers, or with null for all that the link does. The
  // next two calls wait for those that are running, so a caller that must not block calls this first.
  void stop(Link& link, const Origin* origin, ucs_status_t status);

  // Completes the origin's transfers with `status`. Only for a link within the host.
  void cancel(Link& link, const Origin& origin, ucs_status_t status);

  // Completes all transfers of a link whose wire and peer touch our memory no more, and forgets it.
  void abandon(Link& link, ucs_status_t status);

  // Unmaps what peers have freed, and all memory of a `departed` peer whose links are abandoned.
  void sweep_mappings(const LocalPeer* departed = nullptr);
  bool has_mappings() { return !mapper_.imports().empty(); }

  bool has_transfers() const { return initiator_.has_transfers(); }
  bool has_work() const {
    return !resources_.scheduled.empty() || is_running() || resources_.copies.is_probing();
  }
  unsigned progress();

  // Something will finish without any event to say so.
  bool is_running() const { return resources_.copies.busy() || initiator_.has_completions(); }

 private:
  ucs_status_t start(const Transfer& transfer);
  unsigned collect_copies();
  unsigned run_links();

  Resources resources_;
  PeerMapper mapper_;
  Initiator initiator_;
  Responder responder_;
  Load unsubmitted_;  // between GPUs, since copies were last started
  SharedAllocation received_;
  ucs_status_t kept_error_ = UCS_OK;
};

}  // namespace skua::transfer
