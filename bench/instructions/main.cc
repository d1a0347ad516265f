// Sends short active messages between two interfaces of one UCT transport, for callgrind to count the
// instructions of the functions named counted_*. It sleeps before each progress call, to keep idle polls out.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "transport/side.h"

namespace {

using namespace skua::bench;

constexpr int kWarmUp = 8;
constexpr useconds_t kNap = 3000;
constexpr int kMaxNaps = 5000;

}  // namespace

extern "C" {
[[gnu::noipa]] ucs_status_t counted_send(uct_ep_h endpoint) { return send_short(endpoint); }
[[gnu::noipa]] unsigned counted_receive(uct_worker_h worker) { return uct_worker_progress(worker); }
[[gnu::noipa]] unsigned counted_sender_progress(uct_worker_h worker) { return uct_worker_progress(worker); }
}

namespace {

// Returns how many progress calls found that the message had not come yet.
int exchange(Side& from, Side& to, bool counted) {
  const long awaited = to.received + 1;
  uct_ep_h endpoint = from.endpoints.front();
  bool sent = false;
  for (int naps = 0; naps < kMaxNaps; ++naps) {
    const ucs_status_t status = sent ? UCS_OK : counted ? counted_send(endpoint) : send_short(endpoint);
    if (status != UCS_ERR_NO_RESOURCE) require(status, "sending");
    sent = status == UCS_OK;
    usleep(kNap);
    counted ? counted_receive(to.worker) : uct_worker_progress(to.worker);
    counted ? counted_sender_progress(from.worker) : uct_worker_progress(from.worker);
    if (to.received == awaited) return naps;
  }
  throw std::runtime_error("a message did not arrive");
}

}  // namespace

int main(int argc, char** argv) try {
  const long messages = argc == 4 ? std::strtol(argv[3], nullptr, 10) : 0;
  if (messages <= 0) throw std::runtime_error("usage: skua_messages TRANSPORT DEVICE COUNT");
  const Domain domain = find_domain(argv[1], argv[2]);
  Side from(domain.get(), argv[1], argv[2]);
  Side to(domain.get(), argv[1], argv[2]);
  connect(from, to);
  for (int i = 0; i < kWarmUp; ++i) exchange(from, to, false);
  long idle = 0;
  for (long i = 0; i < messages; ++i) idle += exchange(from, to, true);
  std::printf("%ld\n", idle);
  std::fflush(stdout);
  _exit(0);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "skua_messages: %s\n", failure.what());
  return 1;
}
