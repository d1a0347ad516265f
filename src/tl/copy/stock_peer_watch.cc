#include "tl/copy/stock_peer_watch.h"

#include <sys/timerfd.h>
#include <ucs/async/async_fwd.h>
#include <ucs/debug/log_def.h>
#include <unistd.h>

#include "base/counters.h"
#include "base/log.h"
#include "base/ucx/boundary.h"

namespace skua::tl::copy {

StockPeerWatch::~StockPeerWatch() {
  if (timer_ && !mark_.inherited()) ucs_async_remove_handler(timer_.get(), 1);
}

// On UCX's own thread, since the sender may be asleep.
void StockPeerWatch::on_protocol_choice() {
  if (vendor_ == nullptr || settled_) return;
  std::call_once(started_, [this] {
    constexpr itimerspec kEverySecond{{1, 0}, {1, 0}};
    timer_ = FileDescriptor(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
    const auto handler = [](int /*fd*/, ucs_event_set_types_t /*events*/, void* watch) {
      ucx::guarded([&] { static_cast<StockPeerWatch*>(watch)->tick(); });
    };
    if (timerfd_settime(timer_.get(), 0, &kEverySecond, nullptr) != 0 ||
        ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD_SPINLOCK, timer_.get(), UCS_EVENT_SET_EVREAD,
                                    handler, this, nullptr) != UCS_OK) {
      timer_.reset();
    }
  });
}

void StockPeerWatch::tick() {
  constexpr unsigned kPatience = 3;
  std::uint64_t expirations = 0;
  if (read(timer_.get(), &expirations, sizeof expirations) < 0 || settled_) return;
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
