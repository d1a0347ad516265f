#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "base/counters.h"
#include "base/queue.h"
#include "tl/transfer/copier.h"
#include "tl/transfer/link.h"
#include "tl/transfer/pool_allocator.h"

namespace skua::transfer {

inline constexpr std::size_t kMaxBuffered = 16384;

struct PoolSource {
  // Called at first need, and again after a failure. The pool outlives the engine.
  std::function<Result<Pool*>()> open;

  // Peers copy to and from the pool themselves. Otherwise half of it is kept for serving them, so that two
  // sides whose own transfers fill their pools can still answer each other.
  bool shared = false;

  // Never more than an eighth of a pool, unless it is set.
  std::size_t largest_fragment = 0;
};

// What the two roles of an engine share.
struct Workshop {
  Workshop(Counters& counts, PoolSource pool_source) : counters(counts), source(std::move(pool_source)) {}

  Result<> open_pool();
  Fragment& new_fragment(Link& link, bool sends, std::uintptr_t address, std::size_t length);
  void recycle(Fragment& fragment);

  // Between the fragment's place in its pool and its place in a GPU buffer.
  void start_copy(Fragment& fragment, const md::Allocation& allocation);
  static void copy_on_host(const Fragment& fragment);

  Counters& counters;
  PoolSource source;
  Pool* pool = nullptr;
  std::optional<PoolAllocator> own_room;
  std::optional<PoolAllocator> service_room;
  Recycler<Fragment> fragments;
  Copier copier;

  // Links that have something to start or to post.
  std::vector<Link*> scheduled;
  void schedule(Link& link);
  void enqueue(Fragment& fragment, Fragment::Step step);

  // Tells the peer of a failure that is not its user's fault.
  void complain(Link& link, const Error& error);
  static void send_complaint(Link& link);
};

}  // namespace skua::transfer
