#include "tl/copy/stock_peer_watch.h"

#include <ucs/debug/log_def.h>
#include <unistd.h>

#include "base/counters.h"
#include "base/log.h"

namespace skua::tl::copy {

// On UCX's own thread, since the sender may be asleep.
void StockPeerWatch::on_protocol_choice() {
  if (vendor_ == nullptr || settled_) return;
  std::call_once(started_, [this] {
    const Result<> started = timer_.start(std::chrono::seconds(1), [this] { tick(); });
    if (!started) log::diag("cannot watch for a peer without skua: {}", started.error().message);
  });
}

void StockPeerWatch::tick() {
  constexpr unsigned kPatience = 3;
  if (settled_) return;
  seconds_ = copied_.exchange(false) || !waiting_ ? 0 : seconds_ + 1;
  if (seconds_ < kPatience) return;
  settled_ = true;
  // skua_rc may be serving a peer whose address held network devices only.
  const bool registered = Counters::totals()[static_cast<std::size_t>(Counter::registrations)] != 0;
  if (registered && access("/dev/infiniband", F_OK) == 0) return;
  log::warn(
      "a transfer of {0} memory is waiting, and no peer of this process is known to have loaded skua. A UCX "
      "that has neither skua nor {0} support cannot receive such a rendezvous, and both sides wait for ever. "
      "Fix: load skua in the peer too, or set UCX_RNDV_THRESH=inf here",
      vendor_);
  ucs_log_flush();  // UCX flushes only errors, and this process will be killed
}

}  // namespace skua::tl::copy
