#include "tl/shm/endpoint.h"

#include <cstring>

#include "base/log.h"
#include "tl/shm/interface.h"

namespace skua::shm {
namespace {

ucs_status_t status_of(ssize_t sent) { return sent < 0 ? static_cast<ucs_status_t>(sent) : UCS_OK; }

std::byte* append(std::byte* to, const void* from, std::size_t length) {
  if (length != 0) std::memcpy(to, from, length);
  return to + length;
}

}  // namespace

Endpoint::Endpoint(Interface& interface, std::uint64_t peer) : wire::Endpoint(interface, peer) {}

template <class Fill>
ssize_t Endpoint::send_message(std::uint8_t id, std::size_t most, Fill fill) {
  if (id >= UCT_AM_ID_MAX) [[unlikely]] {
    return log::report(skua::fail(UCS_ERR_INVALID_PARAM, "there is no active message id {}", id));
  }
  if (const ucs_status_t status = ready(); status != UCS_OK) return status;
  std::byte* room = connection().reserve(most);
  if (room == nullptr) return UCS_ERR_NO_RESOURCE;
  const std::size_t length = fill(room);
  connection().commit(RecordKind::message, id, length);
  wire().counters().add(Counter::host_bytes, length);
  return static_cast<ssize_t>(length);
}

ucs_status_t Endpoint::am_short(std::uint8_t id, std::uint64_t header, const void* payload, unsigned length) {
  const std::size_t total = sizeof header + length;
  if (total > kMaxShort) return log::report(wire::too_long("short message", total, kMaxShort));
  return status_of(send_message(id, total, [&](std::byte* room) {
    append(append(room, &header, sizeof header), payload, length);
    return total;
  }));
}

ucs_status_t Endpoint::am_short_iov(std::uint8_t id, const uct_iov_t* iov, std::size_t count) {
  const std::span parts(iov, count);
  std::size_t total = 0;
  for (const uct_iov_t& part : parts) total += part.length * part.count;
  if (total > kMaxShort) return log::report(wire::too_long("short message", total, kMaxShort));
  return status_of(send_message(id, total, [&](std::byte* room) {
    for (const uct_iov_t& part : parts) room = append(room, part.buffer, part.length * part.count);
    return total;
  }));
}

ssize_t Endpoint::am_bcopy(std::uint8_t id, uct_pack_callback_t pack, void* argument, unsigned /*flags*/) {
  return send_message(id, kMaxBcopy, [&](std::byte* room) { return pack(room, argument); });
}

ucs_status_t Endpoint::put_short(const void* buffer, unsigned length, std::uint64_t remote, uct_rkey_t key) {
  if (length == 0) return UCS_OK;
  const ucs_status_t status = ready_for(key);
  return status != UCS_OK ? status : stage_put_short(buffer, length, remote, key);
}

ssize_t Endpoint::put_bcopy(uct_pack_callback_t pack, void* argument, std::uint64_t remote, uct_rkey_t key) {
  const ucs_status_t status = ready_for(key);
  return status != UCS_OK ? ssize_t{status} : stage_put_bcopy(pack, argument, remote, key);
}

ucs_status_t Endpoint::get_bcopy(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                                 std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  if (length == 0) return UCS_OK;
  const ucs_status_t status = ready_for(key);
  return status != UCS_OK ? status : stage_get_bcopy(unpack, argument, length, remote, key, completion);
}

ucs_status_t Endpoint::put_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote,
                                 uct_rkey_t key, uct_completion_t* completion) {
  return transfer(true, iov, count, remote, key, completion);
}

ucs_status_t Endpoint::get_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote,
                                 uct_rkey_t key, uct_completion_t* completion) {
  return transfer(false, iov, count, remote, key, completion);
}

ucs_status_t Endpoint::transfer(bool is_put, const uct_iov_t* iov, std::size_t count, std::uint64_t remote,
                                uct_rkey_t key, uct_completion_t* completion) {
  if (count > 1) return log::report(skua::fail(UCS_ERR_INVALID_PARAM, "skua_shm takes one buffer at a time"));
  if (count == 0 || iov->length * iov->count == 0) return UCS_OK;
  if (const ucs_status_t status = ready_for(key); status != UCS_OK) return status;
  const auto access = access_to(*iov);
  return access ? stage(is_put, *iov, **access, remote, key, completion) : access.error().status;
}

ucs_status_t Endpoint::put_list(const ucx::PutList& list, uct_completion_t* completion) {
  if (list.count > kMaxPutList) {
    return log::report(
        skua::fail(UCS_ERR_INVALID_PARAM, "skua_shm takes at most {} buffers in one put", kMaxPutList));
  }
  ucs_status_t status = ready();
  if (status != UCS_OK) return status;
  if (!link_->has_room_for(list.count)) return UCS_ERR_NO_RESOURCE;
  int started = 0;
  for (std::size_t i = 0; i < list.count && !UCS_STATUS_IS_ERR(status); ++i) {
    const uct_iov_t iov{list.buffers[i], list.lengths[i], list.handles[i], 0, 1};
    status = transfer(true, &iov, 1, list.remote_addresses[i], list.keys[i], completion);
    if (status == UCS_INPROGRESS) ++started;
  }
  if (started == 0) return status;
  if (completion != nullptr) {
    completion->count += started - 1;  // the caller counts one
    if (UCS_STATUS_IS_ERR(status)) uct_completion_update_status(completion, status);
  }
  return UCS_INPROGRESS;
}

ucs_status_t Endpoint::flush(unsigned flags, uct_completion_t* completion) {
  if ((flags & UCT_FLUSH_FLAG_CANCEL) != 0) return cancel();
  const ucs_status_t status = flush_staged(completion, flags);
  return status == UCS_OK && link_ != nullptr && !connection().is_introduced() ? UCS_ERR_NO_RESOURCE : status;
}

ucs_status_t Endpoint::fence(unsigned /*flags*/) {
  fence_staged();
  return UCS_OK;
}

// A connection reports its peer's end by itself.
ucs_status_t Endpoint::check(unsigned /*flags*/, uct_completion_t* /*completion*/) {
  if (link_ == nullptr && failure() == UCS_OK) connect();
  return UCS_OK;
}

bool Endpoint::is_connected_to(const ucx::PeerAddress& peer) const {
  const auto worker = static_cast<const Interface&>(wire()).worker_at(peer);
  return worker && *worker == this->peer();
}

ucs_status_t Endpoint::ready_for(uct_rkey_t key) {
  if (!md::RemoteKey(key).direct()) return ready();
  return log::report(skua::fail(UCS_ERR_INVALID_PARAM, "a remote key is not one of skua_shm's"));
}

// After a failure the operation waits in the pending queue, until the user has been told.
ucs_status_t Endpoint::connect() {
  if (peer_has_left_) {
    fail(skua::fail(UCS_ERR_CONNECTION_RESET, "skua_shm: the peer has closed its worker"));
  } else if (const auto connection = static_cast<Interface&>(wire()).connection_to(peer())) {
    link_ = *connection;
    had_link_ = true;
    (*connection)->join(*this);
  } else {
    fail(skua::fail(connection.error().status, "skua_shm cannot connect: {}", connection.error().message));
  }
  return admit();
}

void Endpoint::lose_peer(const Error& error, bool orderly) {
  if (!orderly || origin().transfers != 0) return fail(error);
  peer_has_left_ = true;
  close(error.status);
}

void Endpoint::close(ucs_status_t status) {
  if (link_ != nullptr) static_cast<Connection*>(std::exchange(link_, nullptr))->leave(*this, status);
}

}  // namespace skua::shm
