#pragma once

#include <ucp/api/ucp.h>

#include <deque>
#include <list>
#include <vector>

#include "gtest/tl/wire/bed.h"

namespace skua::test {

// All that another rank needs to reach one, and a buffer of its.
struct Card {
  std::byte worker[2048];
  std::byte key[512];
  std::uint64_t buffer;
};

struct RankOptions {
  ucs_thread_mode_t threads = UCS_THREAD_MODE_SINGLE;
  ucp_context_h context = nullptr;  // another rank's, to share
  std::uint64_t features = 0;       // beyond tags, RMA and wake-up
  ucp_err_handling_mode_t errors = UCP_ERR_HANDLING_MODE_PEER;
};

// A UCP worker, as an application has one, with endpoints in peer-failure mode.
class Rank {
 public:
  struct Peer {
    ucp_ep_h endpoint = nullptr;
    ucp_rkey_h key = nullptr;
    std::uint64_t buffer = 0;
    ucs_status_t failure = UCS_OK;
  };

  explicit Rank(RankOptions options = {});
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank();

  Card card(void* exposed, std::size_t size);
  Card card(const Guarded& exposed) { return card(exposed.data(), exposed.size()); }
  void unmap_all();
  Peer& connect(const Card& card);
  ucs_status_t close(Peer& peer, bool by_force = true);

  void* put(const Peer& peer, const void* from, std::size_t length, std::size_t at = 0) const;
  void* get(const Peer& peer, void* to, std::size_t length, std::size_t at = 0) const;
  void* flush(const Peer& peer) const;
  void* flush_worker() const;
  void* send(const Peer& peer, const void* from, std::size_t length, ucp_tag_t tag = 0) const;
  void* receive(void* to, std::size_t length, ucp_tag_t tag = 0) const;

  // UCS_INPROGRESS if the request is still open when patience runs out. Otherwise it is freed.
  ucs_status_t wait(void* request, std::chrono::milliseconds patience = 30s);
  static ucs_status_t collect(void* request);

  template <class Condition>
  bool until(Condition reached, std::chrono::milliseconds patience = 30s) {
    return eventually([&] { return progress(); }, reached, patience);
  }
  unsigned progress() const;

  ucp_context_h context = nullptr;
  ucp_worker_h worker = nullptr;
  std::vector<Rank*> companions;  // in this thread, and so progressed with it

 private:
  RankOptions options_;
  std::deque<Peer> peers_;
  std::list<ucp_mem_h> mapped_;
};

}  // namespace skua::test
