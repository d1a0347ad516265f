#pragma once

#include <cstddef>
#include <cstdint>

#include "tl/transfer/workshop.h"

namespace skua::transfer {

struct LocalBuffer {
  std::uintptr_t address;
  std::size_t length;
  const md::Access& access;
};

struct RemoteBuffer {
  std::uint64_t address;
  md::RemoteKey key;
};

// The side that starts transfers. It cuts them into fragments, each of which is copied into the pool if it
// must be, moved by the wire or by the peer, and copied out of the pool if it must be.
class Initiator {
 public:
  explicit Initiator(Workshop& shop) : shop_(shop) {}

  // `wanted` has the fields before fragment_size.
  ucs_status_t start(const Transfer& wanted);
  ssize_t put_packed(Link& link, uct_pack_callback_t pack, void* argument, RemoteBuffer to);

  // Starts one more fragment for the link, if it has one and may.
  bool start_fragment(Link& link);
  bool post(Fragment& fragment);
  void copied(Fragment& fragment);
  void crossed(Fragment& fragment);
  Result<> take_reply(Link& link, const Message& reply);

  void cancel(Link& link, ucs_status_t status);
  void finish(Fragment& fragment, ucs_status_t status);

  bool has_completions() const { return !finished_.empty(); }
  unsigned run_completions() { return run_completions(finished_); }
  void run_completions_of(const Link& link);

 private:
  Transfer& admit(const Transfer& wanted);
  std::size_t fragment_size_for(const Transfer& transfer) const;
  std::size_t fair_share(const Link& link) const;
  Fragment* cut_fragment(Transfer& transfer, std::size_t length, std::size_t least, bool pooled);
  unsigned run_completions(Queue<Transfer>& finished);
  void stop(Transfer& transfer, ucs_status_t status);

  Workshop& shop_;
  Recycler<Transfer> transfers_;
  Queue<Transfer> finished_;
  std::size_t busy_links_ = 0;
};

}  // namespace skua::transfer
