#pragma once

#include <memory>
#include <string>

#include "tl/transfer/peer_mapper.h"
#include "tl/transfer/resources.h"

namespace skua::transfer {

// What a peer has asked for. One that is larger than our own fragments is served in parts.
struct Request : Fragment {
  bool acquire() override;
  bool release() override;

  std::size_t served() const { return address - asked.address; }
  md::Range part() const { return {address, address + length}; }

  Message asked;
  std::shared_ptr<md::Binding> binding;
  std::uint64_t unmaps = 0;  // of the process, before it was last admitted

  bool is_answered = false;  // all that is left is to send what follows
  std::uint64_t value = 0;
  std::optional<Error> error;
  std::unique_ptr<md::Export> exported;
};

// The side whose buffer a peer cannot reach. It checks each request, moves the bytes between the buffer and
// the window that the request names, and replies. It never waits for the peer's processor.
class Responder final : public Role {
 public:
  Responder(Resources& resources, PeerMapper& mapper) : resources_(resources), mapper_(mapper) {}

  Result<> take_request(Link& link, const Message& message);

  // Serves the next part of the link's requests, if it has one and may.
  bool start_next(Link& link);

  // stop() lets no further copy start. Once none is running, forget() drops the rest.
  void stop(Link& link);
  void forget(Link& link);

  bool post(Fragment& fragment) override;
  void copied(Fragment& fragment) override;
  void moved(Fragment& fragment) override;

 private:
  Result<> admit(Request& request);
  Result<bool> start_part(Request& request);
  Result<bool> start_relayed(Request& request);
  Result<> apply_atomic(Request& request);
  template <class Access>
  Result<> access_host(Request& request, const Access& access);
  void copy_with_host(Request& request, HostPool& pool, std::size_t offset);
  void end_part(Request& request);
  void answer(Request& request, const Result<>& outcome);
  bool send_answer(const Request& request);
  void forget(Request& request);

  Resources& resources_;
  PeerMapper& mapper_;
  Recycler<Request> requests_;
  std::size_t busy_links_ = 0;
};

}  // namespace skua::transfer
