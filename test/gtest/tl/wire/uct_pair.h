#pragma once

#include <deque>

#include "gtest/support/completion.h"
#include "gtest/tl/wire/uct_side.h"

namespace skua::test {

// Two sides in one thread, and an endpoint from the first to the second.
struct UctPair {
  template <class Condition>
  bool until(Condition reached, std::chrono::milliseconds patience = 30s) {
    const auto progress = [&] {
      return uct_worker_progress(a.worker) + (b && !b_is_stalled ? uct_worker_progress(b->worker) : 0);
    };
    return eventually(progress, reached, patience);
  }

  // Repeats an operation for as long as it finds no resources.
  template <class Operation>
  ucs_status_t insist(Operation operation) {
    ssize_t outcome = UCS_ERR_NO_RESOURCE;
    until([&] { return (outcome = operation()) != UCS_ERR_NO_RESOURCE; });
    return outcome > UCS_INPROGRESS ? UCS_OK : static_cast<ucs_status_t>(outcome);
  }

  template <class Operation>
  ucs_status_t finish(Operation operation) {
    Completion& completion = completions.emplace_back();
    const ucs_status_t status = insist([&] { return operation(&completion); });
    return status == UCS_INPROGRESS && until([&] { return completion.done(); }) ? completion.status : status;
  }

  ucs_status_t flush() {
    return finish([&](Completion* done) { return uct_ep_flush(endpoint, 0, done); });
  }
  ucs_status_t put(const uct_iov_t& from, std::uint64_t to, uct_rkey_t key) {
    const ucs_status_t status =
        finish([&](Completion* done) { return uct_ep_put_zcopy(endpoint, &from, 1, to, key, done); });
    return status == UCS_OK ? flush() : status;
  }
  ucs_status_t get(const uct_iov_t& to, std::uint64_t from, uct_rkey_t key) {
    return finish([&](Completion* done) { return uct_ep_get_zcopy(endpoint, &to, 1, from, key, done); });
  }
  ucs_status_t signal() {
    return insist([&] { return uct_ep_am_short(endpoint, UctSide::kMessageId, 0, nullptr, 0); });
  }
  Guarded& buffer(Memory memory, std::size_t length) { return buffers.emplace_back(memory, length); }

  bool b_is_stalled = false;
  std::deque<Completion> completions;
  std::deque<Guarded> buffers;
  UctSide a{0};
  std::optional<UctSide> b{std::in_place, 1};
  uct_ep_h endpoint = a.connect(*b);
};

}  // namespace skua::test
