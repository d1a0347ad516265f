#pragma once

#include "tl/copy/interface.h"

namespace skua::tl::copy {

// The "remote" address is one of this process. Nothing is ever refused for lack of resources.
class Endpoint final : public ucx::Endpoint {
 public:
  explicit Endpoint(Interface& interface) : ucx::Endpoint(interface) {}

  bool is_connected_to(const ucx::PeerAddress& peer) const override { return bool(owner().reaches(peer)); }

  ucs_status_t put_short(const void* buffer, unsigned length, std::uint64_t remote, uct_rkey_t /*key*/) {
    return copier().copy_now({at(remote), static_cast<std::byte*>(const_cast<void*>(buffer)), length});
  }

  ucs_status_t get_short(void* buffer, unsigned length, std::uint64_t remote, uct_rkey_t /*key*/) {
    return copier().copy_now({static_cast<std::byte*>(buffer), at(remote), length});
  }

  ucs_status_t put_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote, uct_rkey_t /*key*/,
                         uct_completion_t* completion) {
    if (count != 1) return count == 0 ? UCS_OK : UCS_ERR_INVALID_PARAM;
    return copier().start_copy({at(remote), buffer_of(*iov), length_of(*iov), registration_of(*iov)},
                               completion);
  }

  ucs_status_t get_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote, uct_rkey_t /*key*/,
                         uct_completion_t* completion) {
    if (count != 1) return count == 0 ? UCS_OK : UCS_ERR_INVALID_PARAM;
    return copier().start_copy({buffer_of(*iov), at(remote), length_of(*iov), registration_of(*iov)},
                               completion);
  }

  ucs_status_t pending_add(uct_pending_req_t* /*request*/, unsigned /*flags*/) { return UCS_ERR_BUSY; }
  ucs_status_t flush(unsigned /*flags*/, uct_completion_t* completion) {
    return owner().flush_then(completion);
  }
  ucs_status_t fence(unsigned /*flags*/) { return owner().fence(); }

 private:
  Interface& owner() const { return *static_cast<Interface*>(iface); }
  Interface& copier() const { return owner().watch().on_copy(), owner(); }
  static std::byte* at(std::uint64_t address) { return reinterpret_cast<std::byte*>(address); }
  static std::byte* buffer_of(const uct_iov_t& iov) { return static_cast<std::byte*>(iov.buffer); }
  static std::size_t length_of(const uct_iov_t& iov) { return iov.length * iov.count; }
  static md::HostRegistration* registration_of(const uct_iov_t& iov) {
    return static_cast<md::HostRegistration*>(iov.memh);
  }
};

}  // namespace skua::tl::copy
