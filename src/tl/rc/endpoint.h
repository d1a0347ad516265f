#pragma once

#include <cstddef>
#include <cstdint>

#include "tl/rc/connection.h"
#include "tl/wire/endpoint.h"

namespace skua::rc {

inline constexpr std::size_t kMaxHeader = 256;  // of am_zcopy

// It connects at its first operation: UCP makes endpoints for lanes that it never uses.
class Endpoint final : public wire::Endpoint {
 public:
  Endpoint(Interface& interface, Peer peer, unsigned flow);

  // Here, so that the data path is compiled together with its callers.
  static uct_iface_ops_t data_path();

  bool is_connected_to(const ucx::PeerAddress& peer) const override;

  ucs_status_t am_short(std::uint8_t id, std::uint64_t header, const void* payload, unsigned length);
  ucs_status_t am_short_iov(std::uint8_t id, const uct_iov_t* iov, std::size_t count);
  ssize_t am_bcopy(std::uint8_t id, uct_pack_callback_t pack, void* argument, unsigned flags);
  ucs_status_t am_zcopy(std::uint8_t id, const void* header, unsigned header_length, const uct_iov_t* iov,
                        std::size_t count, unsigned flags, uct_completion_t* completion);

  ucs_status_t put_short(const void* buffer, unsigned length, std::uint64_t remote, uct_rkey_t key);
  ssize_t put_bcopy(uct_pack_callback_t pack, void* argument, std::uint64_t remote, uct_rkey_t key);
  ucs_status_t put_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote, uct_rkey_t key,
                         uct_completion_t* completion);
  ucs_status_t get_bcopy(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                         std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion);
  ucs_status_t get_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote, uct_rkey_t key,
                         uct_completion_t* completion);

  ucs_status_t flush(unsigned flags, uct_completion_t* completion);
  ucs_status_t fence(unsigned flags);
  ucs_status_t check(unsigned flags, uct_completion_t* completion);

 private:
  void close(ucs_status_t status) override { channel_.close(status); }

  ucs_status_t admit_connected() override;
  bool is_writing() const override;
  ucs_status_t begin();
  [[gnu::noinline]] ucs_status_t join();
  ucs_status_t begin_message(std::uint8_t id);
  [[gnu::noinline]] ucs_status_t am_short_slowly(std::uint8_t id, std::uint64_t header, const void* payload,
                                                 unsigned length);
  SendBuffer* buffer_for_access();
  ucs_status_t transfer(bool is_put, const uct_iov_t* iov, std::size_t count, std::uint64_t remote,
                        md::RemoteKey key, uct_completion_t* completion);
  bool knows_chunks(md::RemoteKey key, std::uint64_t remote, std::size_t length);
  ucs_status_t transfer_by_chunk(bool is_put, const uct_iov_t& iov, bool has_own_chunks, std::uint64_t remote,
                                 md::RemoteKey key, uct_completion_t* completion);
  void post_direct(bool is_put, const uct_iov_t& iov, const md::Access& access, std::uint64_t remote,
                   md::RemoteKey key, uct_completion_t* completion);
  bool narrow(md::RemoteKey& key, std::uint64_t remote, std::size_t length);
  Interface& interface() const;

  Channel channel_;
  const Peer peer_address_;
  const unsigned flow_;
};

}  // namespace skua::rc
