#pragma once

#include <sys/types.h>

#include "base/file_descriptor.h"
#include "gtest/tl/wire/rank.h"

namespace skua::test {

// A rank in a process of its own, with one buffer. Between orders it sleeps on its worker.
class RemoteRank {
 public:
  enum class Verb : std::uint8_t {
    connect,  // to `card`
    write,    // the pattern `seed` into the buffer
    check,    // that the buffer holds it
    send,     // the buffer, to the latest peer
    receive,  // into the buffer
    scatter,  // put the pattern `seed` at `at` in every peer's buffer
    fork,     // a child that runs the exit handlers, and one that outlives the rank
    block,    // in ucp_worker_wait, from now on
    run_dry,  // of descriptors
    go_away,  // from its worker, until the next order
    renew,    // unmap and free the buffer, and allocate another
    renew_under_mapping,
    is_blank,
  };
  struct Order {
    Verb verb;
    std::uint64_t seed = 0;
    std::size_t length = 0;
    std::size_t at = 0;
    Card card = {};
  };

  RemoteRank(Memory memory, std::size_t length);
  RemoteRank(const RemoteRank&) = delete;
  RemoteRank& operator=(const RemoteRank&) = delete;
  ~RemoteRank();

  const Card& card();
  void tell(const Order& order) const;

  // Progresses `own` until the outcome of the oldest open order comes.
  ucs_status_t outcome(Rank& own) const;
  ucs_status_t ask(Rank& own, const Order& order) const { return tell(order), outcome(own); }

  // The process is not reaped until this object goes.
  void signal(int number) const;
  pid_t pid() const { return pid_; }

  // The other side: what main() runs in place of the tests.
  static bool is_one(int argc, char** argv);
  static int serve(char** argv);

 private:
  pid_t pid_ = -1;
  FileDescriptor channel_;
  std::optional<Card> card_;
};

}  // namespace skua::test
