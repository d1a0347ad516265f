#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <span>

#include "tl/rc/chunk_keys.h"
#include "tl/rc/operation.h"

namespace skua::wire {
class Endpoint;
}

namespace skua::rc {

class Connection;
class Interface;

// An endpoint's share of a connection, or the responder for one of the peer's endpoints. It turns their calls
// into operations, and keeps the order that flush and fence promise. A caller asks has_room() or can_send()
// first.
class Channel final : public transfer::Link {
 public:
  // `endpoint` is null for a responder.
  Channel(Interface& interface, wire::Endpoint* endpoint) : interface_(interface), endpoint_(endpoint) {}

  void join(Connection& connection, std::uint32_t id) { connection_ = &connection, id_ = id; }
  Connection* connection() const { return connection_; }
  std::uint32_t id() const { return id_; }
  bool is_responder() const { return endpoint_ == nullptr; }
  Label label(Label::Kind kind) const { return {kind, is_responder(), id_}; }

  // A responder's failure is that of the whole connection.
  void fail(const Error& error);

  // Completes all that was under way with `status`.
  void close(ucs_status_t status);

  // The same in two steps, of which the second is false while it would wait for the GPU.
  void leave(ucs_status_t status);
  bool finish_closing();

  bool has_room();
  bool can_send();

  // Null if there is none now. It goes back with the operation that names it.
  SendBuffer* take_buffer();
  void give_back(SendBuffer& buffer);

  // `bytes` are at most kMaxShort. Memory is `borrowed` unless it is then.buffer.
  void send_short(std::uint32_t what, std::span<const std::byte> bytes);
  void send_pieces(std::uint32_t what, std::span<const ibv_sge> pieces, bool borrowed,
                   const Continuation& then);

  // With `flush`, a read of the same memory follows the write.
  void write_short(std::span<const std::byte> bytes, RemoteAddress remote, bool flush);
  void write_from(RemoteAddress remote, bool flush, const Continuation& then);
  void read_into(RemoteAddress remote, const Continuation& then);
  void probe(uct_completion_t* completion);

  ucs_status_t flush(uct_completion_t* completion);
  void fence();

  // The interface's fence() has taken it off its list.
  void leave_fence_list() { listed_for_fence_ = false; }

  // Called last by the connection, since the user's callback may post or close.
  void finish(const Continuation& then);

  // Rewrites a read as a message, for a peer whose NIC serves none. That peer answers with a write.
  Result<> request_instead(Operation& read);
  void serve_read(std::span<const std::byte> request);
  void take_read_reply(bool refused);
  bool awaits_reads() const { return requested_reads_ != 0; }

  // For a key that has_chunk_keys(). Empty until the peer has answered.
  std::optional<ChunkKeys::Chunk> chunk_at(md::RemoteKey buffer, std::uint64_t address);
  void serve_chunks(std::span<const std::byte> request);
  void take_chunks(std::span<const std::byte> reply) { chunk_keys_.take(reply); }

  // The peer may still access our memory for it, or owes us a reply.
  bool is_waiting() const {
    return has_partner_ && (has_fragments() || awaits_reads() || chunk_keys_.is_asking());
  }

  // The peer has a responder for it.
  bool has_partner() const { return has_partner_; }

  bool send(std::span<const std::byte> bytes) override;
  bool read(transfer::WireAddress local, transfer::WireAddress remote, std::size_t length,
            transfer::Fragment& ticket) override;
  bool write(transfer::WireAddress local, transfer::WireAddress remote, std::size_t length, bool flush,
             transfer::Fragment& ticket) override;
  void take_error_notice(const Error& error) override;

  // Short messages that may go with no further check. The connection has already counted them.
  int quota = 0;
  std::uint32_t quota_payload = 0;  // the most bytes after the header

  // The last message needs an answer, until the user sends another or the peer leaves.
  bool awaits_answer = false;

 private:
  using Kind = Operation::Kind;

  Operation& start(Kind kind);
  Operation& start_access(Kind kind, RemoteAddress remote);
  void finish_write(Operation& write, bool flush, const Continuation* then);
  void push_writes(const Continuation& then);
  bool settle_fence();
  void land(const Continuation& read);
  void finish_requested_reads();

  Connection* connection_ = nullptr;
  Interface& interface_;
  wire::Endpoint* const endpoint_;
  std::uint32_t id_ = 0;
  int buffers_ = 0;
  int landings_ = 0;         // reads whose landing has not been posted
  int requested_reads_ = 0;  // that have not finished
  int early_replies_ = 0;    // to requests whose own completion has not come
  std::list<Continuation> awaiting_replies_;
  ChunkKeys chunk_keys_;
  bool unordered_writes_ = false;  // to a peer with relaxed ordering, since they were last pushed
  bool fence_due_ = false;
  bool fence_next_ = false;
  bool listed_for_fence_ = false;
  bool has_partner_ = false;
  bool failed_ = false;
};

}  // namespace skua::rc
