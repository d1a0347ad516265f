#pragma once

#include "md/registry/registry.h"
#include "tl/transfer/workshop.h"

namespace skua::transfer {

// The side whose buffer a peer cannot reach. It checks each request, moves the bytes between the buffer and
// the window that the request names, and replies. It never waits for the peer's processor.
class Target {
 public:
  Target(Workshop& shop, md::Registry& registry) : shop_(shop), registry_(registry) {}

  Result<> take_request(Link& link, const Message& request);
  bool post(Fragment& fragment);
  void copied(Fragment& fragment);
  void crossed(Fragment& fragment);

  bool is_starved() const { return !starved_.empty(); }
  unsigned feed_starved();

  // No copy is running.
  void abandon(Link& link);

 private:
  Result<> accept(Fragment& fragment);
  bool find_room(Fragment& fragment);
  void begin_part(Fragment& fragment);
  void copy(Fragment& fragment);
  void end_part(Fragment& fragment);
  void refuse(Fragment& fragment, const Error& error);
  void release_room(Fragment& fragment);
  void forget(Fragment& fragment);

  Workshop& shop_;
  md::Registry& registry_;
  Queue<Fragment> starved_;
};

}  // namespace skua::transfer
