#pragma once

#include <cstddef>
#include <cstdint>

#include "base/queue.h"
#include "base/ucx/interface.h"
#include "tl/transfer/engine.h"

namespace skua::wire {

class Interface;

// What the endpoints of all wires do alike: the pending queue, the operations that the engine carries, their
// order under flush and fence, and failure. UCP may create one on its asynchronous thread while the worker
// progresses, so a constructor leaves the interface's state alone.
class Endpoint : public ucx::Endpoint {
 public:
  // `peer` names the worker at the other end, among those of this wire.
  explicit Endpoint(Interface& interface, std::uint64_t peer = 0);
  ~Endpoint() override;

  std::uint64_t peer() const { return peer_; }

  ucs_status_t pending_add(uct_pending_req_t* request, unsigned flags);
  void pending_purge(uct_pending_purge_callback_t callback, void* argument);

  ucs_status_t atomic32_post(unsigned opcode, std::uint32_t value, std::uint64_t remote, uct_rkey_t key);
  ucs_status_t atomic64_post(unsigned opcode, std::uint64_t value, std::uint64_t remote, uct_rkey_t key);
  ucs_status_t atomic32_fetch(unsigned opcode, std::uint32_t value, std::uint32_t* result,
                              std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion);
  ucs_status_t atomic64_fetch(unsigned opcode, std::uint64_t value, std::uint64_t* result,
                              std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion);
  ucs_status_t atomic_cswap32(std::uint32_t compare, std::uint32_t swap, std::uint64_t remote, uct_rkey_t key,
                              std::uint32_t* result, uct_completion_t* completion);
  ucs_status_t atomic_cswap64(std::uint64_t compare, std::uint64_t swap, std::uint64_t remote, uct_rkey_t key,
                              std::uint64_t* result, uct_completion_t* completion);

  transfer::Origin& origin() { return origin_; }

  // Ends the endpoint. The next progress calls close(), and then tells the user.
  void fail(const Error& error);
  ucs_status_t failure() const { return failure_; }

  // Calls close(), and has the interface delete the endpoint once no call is under way in it.
  void destroy() final;

 protected:
  // Every operation starts with this, and returns what it gives unless that is UCS_OK.
  ucs_status_t admit() { return held_ ? admit_slowly() : UCS_OK; }

  bool admits_at_once() const { return !held_; }

  // Null until the first operation, at which a wire sets it. It may be null again after close().
  transfer::Link* link_ = nullptr;
  bool had_link_ = false;  // for a wire that clears it

  // admit(), and at the first operation the wire's start of a connection.
  virtual ucs_status_t admit_connected() = 0;

  // Stops the wire, and completes all that is under way with `status`. May be called more than once.
  virtual void close(ucs_status_t status) = 0;

  // Whether a put that the wire does by itself is under way.
  virtual bool is_writing() const { return false; }

  // For a buffer that is `direct` at neither end, or at one only. `iov` is one contiguous buffer.
  ucs_status_t stage(bool is_put, const uct_iov_t& iov, const md::Access& access, std::uint64_t remote,
                     uct_rkey_t key, uct_completion_t* completion);
  ucs_status_t stage_put_short(const void* buffer, unsigned length, std::uint64_t remote, uct_rkey_t key);
  ssize_t stage_put_bcopy(uct_pack_callback_t pack, void* argument, std::uint64_t remote, uct_rkey_t key);
  ucs_status_t stage_get_bcopy(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                               std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion);

  // How this side reaches `iov`, which is not empty. An error has been logged, and is to be returned.
  Result<const md::Access*> access_to(const uct_iov_t& iov);

  // The staged half of a flush without UCT_FLUSH_FLAG_CANCEL: the wire's own half follows on UCS_OK.
  ucs_status_t flush_staged(uct_completion_t* completion, unsigned flags);

  // A flush with UCT_FLUSH_FLAG_CANCEL. The endpoint is then good only to be destroyed. It finds no
  // resources while the GPU is still copying for the endpoint.
  ucs_status_t cancel();

  // Holds every later operation until the staged ones have landed.
  void fence_staged();

  Interface& wire() const;

 private:
  friend class Interface;

  struct Pending {
    Pending* next;
    uct_pending_req_t* request;
  };

  ucs_status_t admit_slowly();
  transfer::RemoteBuffer remote_buffer(std::uint64_t address, uct_rkey_t key);
  ucs_status_t start_atomic(unsigned opcode, transfer::Atomic atomic, void* result, std::uint64_t remote,
                            uct_rkey_t key, uct_completion_t* completion);
  void note_flush_caller(const uct_completion_t* completion, unsigned flags);
  bool stop_copying();
  void close_now();
  void update_hold();
  bool is_staging() const { return origin_.transfers != 0; }
  unsigned attend();
  unsigned dispatch_pending();

  const std::uint64_t peer_;
  // The access of the latest buffer that the engine took. That cannot be freed before the engine next
  // completes something, so until then its neighbours need no look at the registry or the driver.
  md::Access access_;
  uct_mem_h access_handle_ = UCT_MEM_HANDLE_NULL;
  std::uint64_t access_valid_at_ = 0;  // the origin's count of completions

  transfer::Origin origin_;
  bool held_ = false;
  bool fenced_ = false;
  bool dispatching_ = false;
  bool destroyed_ = false;
  bool reported_ = false;
  bool has_staged_ = false;
  bool listed_ = false;                             // for attention
  bool flush_drops_error_ = false;                  // the latest flush may be part of the worker's
  bool has_kept_failure_ = false;                   // for the next flush of the worker
  const uct_completion_t* oldest_flush_ = nullptr;  // of those in the pending queue
  ucs_status_t failure_ = UCS_OK;
  std::string failure_cause_;
  Queue<Pending> pending_;
};

}  // namespace skua::wire
