#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tl/shm/connection.h"
#include "tl/wire/endpoint.h"

namespace skua::shm {

// It connects at its first operation: UCP makes endpoints for lanes that it never uses.
class Endpoint final : public wire::Endpoint {
 public:
  static constexpr std::size_t kMaxShort = 2040;
  static constexpr std::size_t kMaxBcopy = 8256;
  static constexpr std::size_t kMaxShortPut = 256;
  static constexpr std::size_t kMaxPutList = 1024;

  Endpoint(Interface& interface, std::uint64_t peer);

  ucs_status_t am_short(std::uint8_t id, std::uint64_t header, const void* payload, unsigned length);
  ucs_status_t am_short_iov(std::uint8_t id, const uct_iov_t* iov, std::size_t count);
  ssize_t am_bcopy(std::uint8_t id, uct_pack_callback_t pack, void* argument, unsigned flags);

  ucs_status_t put_short(const void* buffer, unsigned length, std::uint64_t remote, uct_rkey_t key);
  ssize_t put_bcopy(uct_pack_callback_t pack, void* argument, std::uint64_t remote, uct_rkey_t key);
  ucs_status_t put_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote, uct_rkey_t key,
                         uct_completion_t* completion);
  ucs_status_t get_bcopy(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                         std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion);
  ucs_status_t get_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote, uct_rkey_t key,
                         uct_completion_t* completion);

  ucs_status_t put_list(const ucx::PutList& list, uct_completion_t* completion) override;

  ucs_status_t flush(unsigned flags, uct_completion_t* completion);
  ucs_status_t fence(unsigned flags);
  ucs_status_t check(unsigned flags, uct_completion_t* completion);

  bool is_connected_to(const ucx::PeerAddress& peer) const override;

  // A peer that has closed in good order fails only an endpoint that still wants something of it.
  void lose_peer(const Error& error, bool orderly);

 private:
  Connection& connection() const { return *static_cast<Connection*>(link_); }
  ucs_status_t ready() {
    const ucs_status_t status = admit();
    return status != UCS_OK || link_ != nullptr ? status : connect();
  }
  ucs_status_t admit_connected() override { return ready(); }
  ucs_status_t ready_for(uct_rkey_t key);
  ucs_status_t connect();
  void close(ucs_status_t status) override;

  template <class Fill>
  ssize_t send_message(std::uint8_t id, std::size_t most, Fill fill);
  ucs_status_t transfer(bool is_put, const uct_iov_t* iov, std::size_t count, std::uint64_t remote,
                        uct_rkey_t key, uct_completion_t* completion);

  bool peer_has_left_ = false;
};

}  // namespace skua::shm
