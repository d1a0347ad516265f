#pragma once

#include <uct/api/uct.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "tl/transfer/load_meter.h"
#include "tl/transfer/path_chooser.h"
#include "tl/transfer/peer_mapper.h"
#include "tl/transfer/relay_pool.h"
#include "tl/transfer/resources.h"
#include "tl/transfer/staging_timer.h"

namespace skua::transfer {

// A put, a get or an atomic that this side has started.
struct Transfer {
  enum class Kind : std::uint8_t { put, get, atomic };

  Transfer* next = nullptr;
  Link* link = nullptr;
  Origin* origin = nullptr;  // null while it is idle
  Kind kind = Kind::put;
  std::uintptr_t local = 0;  // of an atomic, where its result goes, or 0
  md::Access access = {};
  std::uint64_t remote = 0;
  md::RemoteKey key{0};
  std::size_t length = 0;
  uct_completion_t* completion = nullptr;
  uct_unpack_callback_t unpack = nullptr;  // takes the bytes of a get, in place of `local`
  void* unpack_argument = nullptr;
  Atomic atomic = {};

  std::optional<Path> path = {};
  Paths refused = {};
  StagingTimer::Record* timing = nullptr;
  std::size_t fragment_size = 0;
  std::size_t started = 0;    // bytes that have become fragments
  std::size_t fragments = 0;  // unfinished
  bool unstarted = false;     // it is in its link's queue
  bool retries = false;       // on another path, once its fragments have ended
  ucs_status_t status = UCS_OK;
};

// The side that starts transfers. It chooses a path for each, cuts it into fragments, and completes it.
class Initiator final : public Role {
 public:
  Initiator(Resources& resources, PeerMapper& mapper)
      : resources_(resources), mapper_(mapper), relay_(resources.registry) {}

  // `wanted` has the fields before `path`.
  ucs_status_t start(const Transfer& wanted);
  ssize_t put_packed(Transfer wanted, uct_pack_callback_t pack, void* argument);

  // Logs the error, tells the peer, and keeps it for the next flush.
  ucs_status_t refuse(Link& link, Origin& origin, const Error& error);

  // Starts more of the link's transfers, if it has some and may.
  bool start_next(Link& link);
  Result<> take_reply(Link& link, const Message& reply);

  // For the link's transfers of one origin, or with null of all. stop() lets no further copy start. Once
  // none is running, complete() ends them. forget() also takes back what the peer was still to answer.
  void stop(Link& link, const Origin* origin, ucs_status_t status);
  void complete(Link& link, const Origin* origin);
  void forget(Link& link);

  bool has_completions() const { return !finished_.empty(); }
  unsigned run_completions() { return run_completions(finished_); }

  bool has_transfers() const { return !meter_.is_idle(); }

  bool launches_wait() const { return chooser_.launches_wait(); }

  bool post(Fragment& fragment) override;
  void copied(Fragment& fragment) override;
  void moved(Fragment& fragment) override;

 private:
  struct Part : Fragment {
    enum class Step : std::uint8_t {
      filling,  // a copy into a pool runs
      queued,   // waits for room on the wire
      moving,   // the wire reads or writes it
      asked,    // waits for the peer's reply
      landing,  // the last copy runs: out of a pool, or the only one
    };

    Step step = Step::queued;
    std::uint32_t tag = 0;
    Transfer* transfer = nullptr;  // null once that has been cancelled
    bool is_request = false;       // it counts among the link's
  };

  Result<> check_key(const Transfer& transfer) const;
  Transfer& admit(const Transfer& wanted);
  bool plan(Transfer& transfer);
  std::size_t fragment_size_for(const Transfer& transfer) const;
  bool start_mapped(Transfer& transfer);
  bool start_pooled(Transfer& transfer);
  std::optional<PoolBudget::Block> take_block(const Transfer& transfer, std::size_t length, bool divisible);
  Part& cut(Transfer& transfer, std::size_t length, bool is_request);
  void copy_with_pool(Part& part, Part::Step step);
  void finish(Part& part);
  void fail(Transfer& transfer, const Error& error, bool may_retry);
  void dequeue(Transfer& transfer);
  void conclude(Transfer& transfer);
  unsigned run_completions(Queue<Transfer>& finished);

  Resources& resources_;
  PeerMapper& mapper_;
  RelayPool relay_;
  Recycler<Transfer> transfers_;
  Recycler<Part> parts_;
  Queue<Transfer> finished_;
  LoadMeter meter_;
  StagingTimer timer_;
  PathChooser chooser_{resources_, mapper_, timer_};
  std::size_t busy_links_ = 0;
  std::string last_refusal_;  // of a path
};

}  // namespace skua::transfer
