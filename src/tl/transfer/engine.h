#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/counters.h"
#include "md/registry/registry.h"
#include "tl/transfer/initiator.h"
#include "tl/transfer/link.h"
#include "tl/transfer/target.h"
#include "tl/transfer/workshop.h"

namespace skua::transfer {

// Carries the puts and gets that a wire cannot do by itself, because one buffer or both are out of its
// reach, and serves the peers' likewise. It belongs to one worker. Completions run only in progress(),
// cancel() and abandon(), and may call back in.
class Engine {
 public:
  Engine(md::Registry& registry, Counters& counters, PoolSource pool);

  // These return UCS_INPROGRESS, UCS_ERR_NO_RESOURCE, or an error that they have logged. `length` is not 0.
  ucs_status_t put(Link& link, const LocalBuffer& from, RemoteBuffer to, uct_completion_t* completion);
  ucs_status_t get(Link& link, const LocalBuffer& to, RemoteBuffer from, uct_completion_t* completion);

  // For at most kMaxBuffered bytes of unregistered memory. put_packed returns the length, or a status.
  ssize_t put_packed(Link& link, uct_pack_callback_t pack, void* argument, RemoteBuffer to);
  ucs_status_t get_unpacked(Link& link, uct_unpack_callback_t unpack, void* argument, std::size_t length,
                            RemoteBuffer from, uct_completion_t* completion);

  // For a transfer that this side refuses before it reaches the engine.
  void complain(Link& link, const Error& error) { shop_.complain(link, error); }

  // After an error the peer is not to be believed, and the wire ends the link.
  Result<> receive(Link& link, std::span<const std::byte> message);
  void moved(Fragment& ticket);

  // Completes the link's transfers with `status`. What the peer may still write to stays set aside until
  // it replies: only for a link with a shared pool.
  void cancel(Link& link, ucs_status_t status);

  // As cancel(), for a link whose wire and peer touch our memory no more. The engine then forgets it.
  void abandon(Link& link, ucs_status_t status);

  bool has_work() const { return !shop_.scheduled.empty() || is_running() || target_.is_starved(); }
  unsigned progress();

  // Something will finish without any event to say so.
  bool is_running() const { return shop_.copier.busy() || initiator_.has_completions(); }

 private:
  unsigned collect_copies();
  unsigned run_links();
  bool post(Fragment& fragment);

  Workshop shop_;
  Initiator initiator_;
  Target target_;
};

}  // namespace skua::transfer
