#include "tl/rc/endpoint.h"

#include <array>
#include <cstring>
#include <vector>

#include "base/log.h"
#include "base/ucx/endpoint_operations.h"
#include "md/gpu/vendors.h"
#include "tl/rc/interface.h"

namespace skua::rc {
namespace {

constexpr std::size_t kMostParts = 1024;  // of a transfer that is cut at the borders of chunks

RemoteAddress address_of(std::uint64_t remote, md::RemoteKey key) {
  return {remote, static_cast<std::uint32_t>(key.token())};
}

ibv_sge piece_of(const void* bytes, std::size_t length, std::uint32_t key = 0) {
  return {reinterpret_cast<std::uintptr_t>(bytes), static_cast<std::uint32_t>(length), key};
}

std::size_t length_of(const uct_iov_t& iov) { return iov.length * iov.count; }

void copy_bytes(void* to, const void* from, std::size_t length) {
  if (length != 0) std::memcpy(to, from, length);
}

// One or two words, as most control messages have, are moved in less time than a call takes.
[[gnu::always_inline]] inline void copy_short(std::byte* to, const std::byte* from, std::size_t length) {
  constexpr std::size_t kWord = sizeof(std::uint64_t);
  if (length - kWord > kWord) return copy_bytes(to, from, length);
  std::memcpy(to, from, kWord);
  std::memcpy(to + length - kWord, from + length - kWord, kWord);
}

// A uct_pack_callback_t for a std::span<const uct_iov_t>.
std::size_t gather(void* to, void* pieces) {
  std::size_t length = 0;
  for (const uct_iov_t& piece : *static_cast<std::span<const uct_iov_t>*>(pieces)) {
    copy_bytes(static_cast<std::byte*>(to) + length, piece.buffer, length_of(piece));
    length += length_of(piece);
  }
  return length;
}

ucs_status_t refuse_length(const char* operation, std::size_t length, std::size_t limit) {
  return log::report(wire::too_long(operation, length, limit));
}

ucs_status_t refuse_pieces(const char* operation, std::size_t limit) {
  return log::report(
      fail(UCS_ERR_INVALID_PARAM, "skua_rc takes at most {} buffers in one {}", limit, operation));
}

// Copies a message's piece to `place` unless the NIC reaches it, even where the settings leave out staging.
Result<md::Access> reach_or_copy(md::Registry& registry, const uct_iov_t& iov, std::byte* place) {
  if (iov.memh == UCT_MEM_HANDLE_NULL || (iov.count > 1 && iov.stride != iov.length)) {
    return fail(UCS_ERR_INVALID_PARAM, "a zero-copy buffer must be contiguous, and have a memory handle");
  }
  const auto address = reinterpret_cast<std::uintptr_t>(iov.buffer);
  auto access = registry.access(*static_cast<md::Registration*>(iov.memh), address, length_of(iov));
  if (access ? access->direct : access.error().status != UCS_ERR_UNSUPPORTED) return access;

  md::Access copied;
  if (const auto allocation = md::classify(iov.buffer)) {
    copied.route = Route::staged;
    SKUA_TRY(allocation->runtime->copy(*allocation, md::Direction::to_host, place, address, length_of(iov)));
  } else {
    copy_bytes(place, iov.buffer, length_of(iov));
  }
  return copied;
}

}  // namespace

Endpoint::Endpoint(Interface& interface, Peer peer, unsigned flow)
    : wire::Endpoint(interface, peer.id.worker),
      channel_(interface, this),
      peer_address_(std::move(peer)),
      flow_(flow) {}

uct_iface_ops_t Endpoint::data_path() { return ucx::endpoint_operations<Endpoint>(); }

Interface& Endpoint::interface() const { return static_cast<Interface&>(*iface); }

bool Endpoint::is_connected_to(const ucx::PeerAddress& peer) const {
  const auto address = interface().read_address(peer);
  return address && address->id == peer_address_.id;
}

inline ucs_status_t Endpoint::begin() {
  if (const ucs_status_t status = admit(); status != UCS_OK) return status;
  return link_ != nullptr ? UCS_OK : join();
}

ucs_status_t Endpoint::join() {
  Connection* connection = interface().connection_to(peer_address_, flow_);
  if (connection == nullptr) return UCS_ERR_NO_RESOURCE;
  connection->add(channel_);
  link_ = &channel_;
  return UCS_OK;
}

inline ucs_status_t Endpoint::begin_message(std::uint8_t id) {
  if (id >= UCT_AM_ID_MAX) [[unlikely]]
    return log::report(skua::fail(UCS_ERR_INVALID_PARAM, "{} is no active message id", id));
  if (const ucs_status_t status = begin(); status != UCS_OK) return status;
  if (!channel_.can_send()) return UCS_ERR_NO_RESOURCE;
  channel_.awaits_answer = false;
  return UCS_OK;
}

SendBuffer* Endpoint::buffer_for_access() { return channel_.has_room() ? channel_.take_buffer() : nullptr; }

[[gnu::always_inline]] inline ucs_status_t Endpoint::am_short(std::uint8_t id, std::uint64_t header,
                                                              const void* payload, unsigned length) {
  OperationPool& operations = interface().operations();
  if (id >= UCT_AM_ID_MAX || !admits_at_once() || channel_.quota == 0 || length > channel_.quota_payload ||
      !operations.has_idle()) [[unlikely]] {
    return am_short_slowly(id, header, payload, length);
  }
  --channel_.quota;
  const std::uint32_t total = sizeof header + length;
  interface().counters().add(Counter::host_bytes, total);
  Operation& message = operations.take_idle();
  message.owner = &channel_;
  Connection& connection = *channel_.connection();
  connection.queue_in_quota(message, id, total);
  // Last, since the copy may be a call, and each value that outlives one costs a saved register.
  std::memcpy(message.bytes, &header, sizeof header);
  copy_short(message.bytes + sizeof header, static_cast<const std::byte*>(payload), length);
  connection.send_queued();
  return UCS_OK;
}

ucs_status_t Endpoint::am_short_slowly(std::uint8_t id, std::uint64_t header, const void* payload,
                                       unsigned length) {
  const uct_iov_t pieces[] = {{&header, sizeof header, nullptr, 0, 1},
                              {const_cast<void*>(payload), length, nullptr, 0, 1}};
  return am_short_iov(id, pieces, std::size(pieces));
}

ucs_status_t Endpoint::am_short_iov(std::uint8_t id, const uct_iov_t* iov, std::size_t count) {
  std::span pieces(iov, count);
  std::size_t total = 0;
  for (const uct_iov_t& piece : pieces) total += length_of(piece);
  if (total > kMaxShort) return refuse_length("short message", total, kMaxShort);
  if (const ucs_status_t status = begin_message(id); status != UCS_OK) return status;
  std::array<std::byte, kMaxShort> bytes;
  channel_.send_short(id, {bytes.data(), gather(bytes.data(), &pieces)});
  channel_.connection()->offer_quota(channel_);
  interface().counters().add(Counter::host_bytes, total);
  return UCS_OK;
}

ssize_t Endpoint::am_bcopy(std::uint8_t id, uct_pack_callback_t pack, void* argument, unsigned /*flags*/) {
  if (const ucs_status_t status = begin_message(id); status != UCS_OK) return status;
  SendBuffer* buffer = channel_.take_buffer();
  if (buffer == nullptr) return UCS_ERR_NO_RESOURCE;
  const std::size_t length = pack(buffer->data, argument);
  if (length <= kMaxShort) {
    channel_.send_short(id, {buffer->data, length});
    channel_.give_back(*buffer);
  } else {
    const ibv_sge piece = buffer->piece(length);
    channel_.send_pieces(id, {&piece, 1}, false, {.buffer = buffer});
  }
  channel_.awaits_answer = id == ucx::kWireupMessage;
  interface().counters().add(Counter::host_bytes, length);
  return static_cast<ssize_t>(length);
}

// A piece that the NIC cannot reach is copied. It takes the place in the buffer that it has in the message.
ucs_status_t Endpoint::am_zcopy(std::uint8_t id, const void* header, unsigned header_length,
                                const uct_iov_t* iov, std::size_t count, unsigned /*flags*/,
                                uct_completion_t* completion) {
  if (count >= kMaxPieces) return refuse_pieces("message", kMaxPieces - 1);
  std::size_t total = header_length;
  for (const uct_iov_t& piece : std::span(iov, count)) total += length_of(piece);
  if (total > kSegment) return refuse_length("message", total, kSegment);
  if (const ucs_status_t status = begin_message(id); status != UCS_OK) return status;
  SendBuffer* buffer = channel_.take_buffer();
  if (buffer == nullptr) return UCS_ERR_NO_RESOURCE;

  copy_bytes(buffer->data, header, header_length);
  std::array<ibv_sge, kMaxPieces> pieces{buffer->piece(header_length)};
  std::array<Route, kMaxPieces> routes{Route::host};
  std::size_t used = 1;
  std::byte* place = buffer->data + header_length;
  for (const uct_iov_t& piece : std::span(iov, count)) {
    const std::size_t length = length_of(piece);
    if (length == 0) continue;
    const auto access = reach_or_copy(interface().registry(), piece, place);
    if (!access) {
      channel_.give_back(*buffer);
      return log::report(access.error());
    }
    routes[used] = access->route;
    pieces[used++] = access->direct ? piece_of(piece.buffer, length, access->local_key)
                                    : piece_of(place, length, buffer->key);
    place += length;
  }
  channel_.send_pieces(id, {pieces.data(), used}, true, {.completion = completion, .buffer = buffer});
  for (std::size_t i = 0; i < used; ++i) {
    interface().counters().add_transfer(routes[i], Route::host, pieces[i].length);
  }
  return UCS_INPROGRESS;
}

// Replaces `key` by that of the peer's chunk that holds the range, if one does. False until that is known.
inline bool Endpoint::narrow(md::RemoteKey& key, std::uint64_t remote, std::size_t length) {
  if (!md::has_chunk_keys(key)) [[likely]]
    return true;
  const auto chunk = channel_.chunk_at(key, remote);
  if (chunk && length <= chunk->end - remote) key = chunk->key;
  return chunk.has_value();
}

ucs_status_t Endpoint::put_short(const void* buffer, unsigned length, std::uint64_t remote, uct_rkey_t key) {
  if (length > kMaxShort) return refuse_length("short put", length, kMaxShort);
  if (const ucs_status_t status = begin(); status != UCS_OK || length == 0) return status;
  md::RemoteKey target(key);
  if (!narrow(target, remote, length)) return UCS_ERR_NO_RESOURCE;
  if (!target.direct()) return stage_put_short(buffer, length, remote, key);
  if (!channel_.has_room()) return UCS_ERR_NO_RESOURCE;
  channel_.write_short({static_cast<const std::byte*>(buffer), length}, address_of(remote, target),
                       target.needs_flush());
  interface().counters().add_transfer(Route::host, target.route(), length);
  return UCS_OK;
}

ssize_t Endpoint::put_bcopy(uct_pack_callback_t pack, void* argument, std::uint64_t remote, uct_rkey_t key) {
  if (const ucs_status_t status = begin(); status != UCS_OK) return status;
  md::RemoteKey target(key);
  if (!narrow(target, remote, kSegment)) return UCS_ERR_NO_RESOURCE;
  if (!target.direct()) return stage_put_bcopy(pack, argument, remote, key);
  SendBuffer* buffer = buffer_for_access();
  if (buffer == nullptr) return UCS_ERR_NO_RESOURCE;
  const std::size_t length = pack(buffer->data, argument);
  if (length == 0) return channel_.give_back(*buffer), 0;
  channel_.write_from(address_of(remote, target), target.needs_flush(),
                      {.buffer = buffer, .local = buffer->piece(length)});
  interface().counters().add_transfer(Route::host, target.route(), length);
  return static_cast<ssize_t>(length);
}

ucs_status_t Endpoint::get_bcopy(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                                 std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  if (length > kSegment) return refuse_length("buffered get", length, kSegment);
  if (const ucs_status_t status = begin(); status != UCS_OK || length == 0) return status;
  md::RemoteKey source(key);
  if (!narrow(source, remote, length)) return UCS_ERR_NO_RESOURCE;
  if (!source.direct()) return stage_get_bcopy(unpack, argument, length, remote, key, completion);
  SendBuffer* buffer = buffer_for_access();
  if (buffer == nullptr) return UCS_ERR_NO_RESOURCE;
  channel_.read_into(address_of(remote, source), {.completion = completion,
                                                  .buffer = buffer,
                                                  .unpack = unpack,
                                                  .unpack_argument = argument,
                                                  .local = buffer->piece(length)});
  interface().counters().add_transfer(Route::host, source.route(), length);
  return UCS_INPROGRESS;
}

ucs_status_t Endpoint::put_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote,
                                 uct_rkey_t key, uct_completion_t* completion) {
  return transfer(true, iov, count, remote, md::RemoteKey(key), completion);
}

ucs_status_t Endpoint::get_zcopy(const uct_iov_t* iov, std::size_t count, std::uint64_t remote,
                                 uct_rkey_t key, uct_completion_t* completion) {
  return transfer(false, iov, count, remote, md::RemoteKey(key), completion);
}

ucs_status_t Endpoint::transfer(bool is_put, const uct_iov_t* iov, std::size_t count, std::uint64_t remote,
                                md::RemoteKey key, uct_completion_t* completion) {
  if (count > 1) return refuse_pieces("put or get", 1);
  const std::size_t length = count != 0 ? length_of(*iov) : 0;
  if (length > interface().max_transfer())
    return refuse_length("put or get", length, interface().max_transfer());
  if (const ucs_status_t status = begin(); status != UCS_OK || length == 0) return status;
  if (md::has_chunk_keys(key) && !(knows_chunks(key, remote, length) && narrow(key, remote, length)))
    return UCS_ERR_NO_RESOURCE;
  const auto found = access_to(*iov);
  if (!found) return found.error().status;
  const md::Access* access = *found;
  if (!access->direct || !key.direct()) {
    return access->by_chunk || md::has_chunk_keys(key)
               ? transfer_by_chunk(is_put, *iov, access->by_chunk, remote, key, completion)
               : stage(is_put, *iov, *access, remote, key.bits(), completion);
  }
  if (!channel_.has_room()) return UCS_ERR_NO_RESOURCE;
  post_direct(is_put, *iov, *access, remote, key, completion);
  return UCS_INPROGRESS;
}

[[gnu::always_inline]] inline void Endpoint::post_direct(bool is_put, const uct_iov_t& iov,
                                                         const md::Access& access, std::uint64_t remote,
                                                         md::RemoteKey key, uct_completion_t* completion) {
  const std::size_t length = length_of(iov);
  const Continuation then{.completion = completion,
                          .local = piece_of(iov.buffer, length, access.local_key),
                          .needs_landing = !is_put && access.needs_flush};
  is_put ? channel_.write_from(address_of(remote, key), key.needs_flush(), then)
         : channel_.read_into(address_of(remote, key), then);
  interface().counters().add_transfer(access.route, key.route(), length);
}

// Asks the peer for the next keys that a transfer lacks. That comes first, since each look at a chunk of our
// own costs calls of the driver.
bool Endpoint::knows_chunks(md::RemoteKey key, std::uint64_t remote, std::size_t length) {
  for (std::size_t done = 0, count = 0; done < length && count < kMostParts; ++count) {
    const auto chunk = channel_.chunk_at(key, remote + done);
    if (!chunk || !chunk->key.direct()) return chunk.has_value();
    done = chunk->end - remote;
  }
  return true;
}

// Cuts a transfer at the borders of both sides' VMM chunks. Either all its parts start, or none.
ucs_status_t Endpoint::transfer_by_chunk(bool is_put, const uct_iov_t& iov, bool has_own_chunks,
                                         std::uint64_t remote, md::RemoteKey key,
                                         uct_completion_t* completion) {
  struct Part {
    uct_iov_t iov;
    md::Access access;
    std::uint64_t remote;
    md::RemoteKey key;
  };
  if (!channel_.has_room()) return UCS_ERR_NO_RESOURCE;
  std::vector<Part> parts;
  const std::size_t length = length_of(iov);
  for (std::size_t done = 0; done < length; done += parts.back().iov.length) {
    uct_iov_t piece{static_cast<std::byte*>(iov.buffer) + done, length - done, iov.memh, 0, 1};
    // The last part takes all that is left, and is staged if that still spans chunks.
    const bool cuts = parts.size() + 1 < kMostParts;
    md::RemoteKey there = key;
    if (cuts && md::has_chunk_keys(key)) {
      const auto chunk = channel_.chunk_at(key, remote + done);
      if (!chunk) return UCS_ERR_NO_RESOURCE;
      there = chunk->key;
      if (there.direct()) piece.length = std::min<std::size_t>(piece.length, chunk->end - (remote + done));
    }
    // The first byte stands for its chunk. Asking for the whole rest would check every later chunk again.
    const bool cuts_here = cuts && has_own_chunks;
    const auto access = access_to(cuts_here ? uct_iov_t{piece.buffer, 1, iov.memh, 0, 1} : piece);
    if (!access) return access.error().status;
    const auto start = reinterpret_cast<std::uintptr_t>(piece.buffer);
    if (cuts_here) piece.length = std::min(piece.length, (*access)->checked.end - start);
    parts.push_back({piece, **access, remote + done, there});
  }
  if (!channel_.has_room_for(parts.size())) return UCS_ERR_NO_RESOURCE;
  if (completion != nullptr) completion->count += static_cast<int>(parts.size()) - 1;
  for (const Part& part : parts) {
    if (part.access.direct && part.key.direct()) {
      post_direct(is_put, part.iov, part.access, part.remote, part.key, completion);
    } else {
      // Across a network only a lack of room keeps it from starting.
      stage(is_put, part.iov, part.access, part.remote, part.key.bits(), completion);
    }
  }
  return UCS_INPROGRESS;
}

ucs_status_t Endpoint::admit_connected() { return begin(); }

bool Endpoint::is_writing() const {
  return channel_.connection() != nullptr && channel_.connection()->is_writing(&channel_);
}

ucs_status_t Endpoint::flush(unsigned flags, uct_completion_t* completion) {
  if ((flags & UCT_FLUSH_FLAG_CANCEL) != 0 || interface().is_inherited()) return cancel();
  if (const ucs_status_t status = flush_staged(completion, flags); status != UCS_OK) return status;
  return channel_.flush(completion);
}

ucs_status_t Endpoint::fence(unsigned /*flags*/) {
  fence_staged();
  channel_.fence();
  return UCS_OK;
}

ucs_status_t Endpoint::check(unsigned /*flags*/, uct_completion_t* completion) {
  const ucs_status_t status = begin();
  if (status == UCS_OK && channel_.has_room()) {
    channel_.probe(completion);
    return completion != nullptr ? UCS_INPROGRESS : UCS_OK;
  }
  if (status != UCS_OK && status != UCS_ERR_NO_RESOURCE) return status;
  // Whatever holds us up is under a time limit of its own.
  return completion != nullptr ? UCS_ERR_NO_RESOURCE : UCS_OK;
}

}  // namespace skua::rc
