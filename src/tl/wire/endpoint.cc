#include "tl/wire/endpoint.h"

#include <cstring>
#include <new>

#include "base/log.h"
#include "tl/wire/interface.h"

namespace skua::wire {

Endpoint::Endpoint(Interface& interface, std::uint64_t peer) : ucx::Endpoint(interface), peer_(peer) {
  const std::lock_guard lock(interface.endpoints_mutex_);
  interface.endpoints_.insert(this);
}

Endpoint::~Endpoint() {
  const std::lock_guard lock(wire().endpoints_mutex_);
  wire().endpoints_.erase(this);
}

Interface& Endpoint::wire() const { return *static_cast<Interface*>(iface); }

// Never "busy": UCP would spin on that without progressing.
ucs_status_t Endpoint::pending_add(uct_pending_req_t* request, unsigned /*flags*/) {
  static_assert(sizeof(Pending) <= sizeof request->priv);
  wire().attend_to(*this);
  pending_.push(*new (request->priv) Pending{nullptr, request});
  update_hold();
  return UCS_OK;
}

void Endpoint::pending_purge(uct_pending_purge_callback_t callback, void* argument) {
  if (pending_.empty()) return;
  const ucx::WorkerLock::Guard guard(wire().lock());
  // A callback may queue its request here again.
  for (Queue<Pending> purged = std::exchange(pending_, {}); !purged.empty();) {
    uct_pending_req_t* request = purged.pop().request;
    if (callback != nullptr) callback(request, argument);
  }
  update_hold();
}

void Endpoint::fail(const Error& error) {
  if (failure_ != UCS_OK || destroyed_) return;
  failure_ = error.status;
  failure_cause_ = error.message;
  // Not only when the user is told, since a flush of the worker may be waiting for these writes.
  has_kept_failure_ = origin_.take_error() != UCS_OK || origin_.writes != 0 || is_writing();
  if (has_kept_failure_) wire().engine().keep_error(failure_);
  update_hold();
  wire().attend_to(*this);
}

void Endpoint::destroy() {
  // One that was never used may be destroyed on UCP's asynchronous thread, which must not wait for the lock.
  std::unique_lock unlisted(wire().endpoints_mutex_);
  wire().endpoints_.erase(this);
  unlisted.unlock();
  if (!had_link_ && !has_staged_ && link_ == nullptr && !listed_) {
    destroyed_ = true;
    close(UCS_ERR_CANCELED);
    delete this;
    return;
  }
  const ucx::WorkerLock::Guard guard(wire().lock());
  destroyed_ = true;
  pending_ = {};
  close_now();
  wire().forget_staging(*this);
  wire().attend_to(*this);
}

ucs_status_t Endpoint::admit_slowly() {
  // Behind the fence, a rendezvous would tell the receiver that its bytes are in place.
  if (fenced_ && origin_.lost_put != UCS_OK)
    fail(skua::fail(origin_.lost_put, "a put has failed, so nothing that a fence orders after it is sent"));
  if (failure_ != UCS_OK) return reported_ || destroyed_ ? failure_ : UCS_ERR_NO_RESOURCE;
  if (fenced_ && !is_staging()) {
    fenced_ = false;
    update_hold();
  }
  return held_ ? UCS_ERR_NO_RESOURCE : UCS_OK;
}

void Endpoint::update_hold() {
  held_ = failure_ != UCS_OK || fenced_ || (!pending_.empty() && !dispatching_);
}

Result<const md::Access*> Endpoint::access_to(const uct_iov_t& iov) {
  const auto address = reinterpret_cast<std::uintptr_t>(iov.buffer);
  if (iov.memh != UCT_MEM_HANDLE_NULL && iov.memh == access_handle_ &&
      access_valid_at_ == origin_.completed && iov.count == 1 &&
      access_.checked.holds({address, address + iov.length})) {
    return &access_;
  }
  auto access = [&]() -> Result<md::Access> {
    if (iov.memh == UCT_MEM_HANDLE_NULL) {
      return skua::fail(UCS_ERR_INVALID_PARAM, "a zero-copy buffer has no memory handle");
    }
    if (iov.count > 1 && iov.stride != iov.length) {
      return skua::fail(UCS_ERR_UNSUPPORTED, "a zero-copy buffer must be contiguous");
    }
    return wire().registry().access(*static_cast<md::Registration*>(iov.memh), address,
                                    iov.length * iov.count);
  }();
  if (!access) {
    wire().engine_for(*this).refuse(*link_, origin_, access.error());
    return access.error();
  }
  // Neighbouring chunks of one registration that are both in use.
  const md::Range known = access_.checked;
  const bool adjoins = iov.memh == access_handle_ && access_valid_at_ == origin_.completed &&
                       !access->direct && !access_.direct &&
                       access->allocation.context == access_.allocation.context &&
                       known.begin <= access->checked.end && access->checked.begin <= known.end;
  access_ = *access;
  if (adjoins)
    access_.checked = {std::min(known.begin, access_.checked.begin),
                       std::max(known.end, access_.checked.end)};
  access_handle_ = UCT_MEM_HANDLE_NULL;
  return &access_;
}

transfer::RemoteBuffer Endpoint::remote_buffer(std::uint64_t address, uct_rkey_t key) {
  return {*link_, origin_, address, md::RemoteKey(key)};
}

ucs_status_t Endpoint::stage(bool is_put, const uct_iov_t& iov, const md::Access& access,
                             std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  const transfer::LocalBuffer here{reinterpret_cast<std::uintptr_t>(iov.buffer), iov.length * iov.count,
                                   access};
  transfer::Engine& engine = wire().engine_for(*this);
  const ucs_status_t status = is_put ? engine.put(here, remote_buffer(remote, key), completion)
                                     : engine.get(here, remote_buffer(remote, key), completion);
  access_handle_ = status == UCS_INPROGRESS ? iov.memh : UCT_MEM_HANDLE_NULL;
  access_valid_at_ = origin_.completed;
  return status;
}

ucs_status_t Endpoint::stage_put_short(const void* buffer, unsigned length, std::uint64_t remote,
                                       uct_rkey_t key) {
  if (length > transfer::kMaxBuffered) return log::report(too_long("put", length, transfer::kMaxBuffered));
  iovec bytes{const_cast<void*>(buffer), length};
  const auto pack = [](void* to, void* argument) {
    const auto& from = *static_cast<const iovec*>(argument);
    if (from.iov_len != 0) std::memcpy(to, from.iov_base, from.iov_len);
    return from.iov_len;
  };
  const ssize_t packed = stage_put_bcopy(pack, &bytes, remote, key);
  return packed < 0 ? static_cast<ucs_status_t>(packed) : UCS_OK;
}

ssize_t Endpoint::stage_put_bcopy(uct_pack_callback_t pack, void* argument, std::uint64_t remote,
                                  uct_rkey_t key) {
  return wire().engine_for(*this).put_packed(pack, argument, remote_buffer(remote, key));
}

ucs_status_t Endpoint::stage_get_bcopy(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                                       std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  if (length > transfer::kMaxBuffered) return log::report(too_long("get", length, transfer::kMaxBuffered));
  if (length == 0) return UCS_OK;
  return wire().engine_for(*this).get_unpacked(unpack, argument, length, remote_buffer(remote, key),
                                               completion);
}

ucs_status_t Endpoint::start_atomic(unsigned opcode, transfer::Atomic atomic, void* result,
                                    std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  if (opcode >= UCT_ATOMIC_OP_LAST) return UCS_ERR_UNSUPPORTED;
  if (const ucs_status_t status = admit_connected(); status != UCS_OK) return status;
  atomic.operation = opcode;
  const ucs_status_t status =
      wire().engine_for(*this).atomic(atomic, result, remote_buffer(remote, key), completion);
  return status == UCS_INPROGRESS && result == nullptr ? UCS_OK : status;
}

ucs_status_t Endpoint::atomic32_post(unsigned opcode, std::uint32_t value, std::uint64_t remote,
                                     uct_rkey_t key) {
  return atomic32_fetch(opcode, value, nullptr, remote, key, nullptr);
}

ucs_status_t Endpoint::atomic64_post(unsigned opcode, std::uint64_t value, std::uint64_t remote,
                                     uct_rkey_t key) {
  return atomic64_fetch(opcode, value, nullptr, remote, key, nullptr);
}

ucs_status_t Endpoint::atomic32_fetch(unsigned opcode, std::uint32_t value, std::uint32_t* result,
                                      std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  return start_atomic(opcode, {.size = sizeof value, .operand = value}, result, remote, key, completion);
}

ucs_status_t Endpoint::atomic64_fetch(unsigned opcode, std::uint64_t value, std::uint64_t* result,
                                      std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  return start_atomic(opcode, {.size = sizeof value, .operand = value}, result, remote, key, completion);
}

ucs_status_t Endpoint::atomic_cswap32(std::uint32_t compare, std::uint32_t swap, std::uint64_t remote,
                                      uct_rkey_t key, std::uint32_t* result, uct_completion_t* completion) {
  return start_atomic(UCT_ATOMIC_OP_CSWAP, {.size = sizeof swap, .operand = swap, .compare = compare}, result,
                      remote, key, completion);
}

ucs_status_t Endpoint::atomic_cswap64(std::uint64_t compare, std::uint64_t swap, std::uint64_t remote,
                                      uct_rkey_t key, std::uint64_t* result, uct_completion_t* completion) {
  return start_atomic(UCT_ATOMIC_OP_CSWAP, {.size = sizeof swap, .operand = swap, .compare = compare}, result,
                      remote, key, completion);
}

// Only the first try of a flush shows whose it is. UCP tries the oldest outside the pending queue too.
void Endpoint::note_flush_caller(const uct_completion_t* completion, unsigned flags) {
  if (dispatching_) oldest_flush_ = completion;
  const bool is_retry = dispatching_ || (completion == oldest_flush_ && !pending_.empty());
  const bool follows_workers_flush = flush_drops_error_ && !pending_.empty();
  if (is_retry || follows_workers_flush) return;
  const bool may_get_error = is_staging() || origin_.error != UCS_OK || !pending_.empty();
  flush_drops_error_ = may_get_error && (flags & UCT_FLUSH_FLAG_REMOTE) == 0 &&
                       wire().may_drop_endpoint_error(origin_.error != UCS_OK);
}

ucs_status_t Endpoint::flush_staged(uct_completion_t* completion, unsigned flags) {
  note_flush_caller(completion, flags);
  if (const ucs_status_t status = admit(); status != UCS_OK) return status;
  if (is_staging() || wire().deferred_.has_completions()) return UCS_ERR_NO_RESOURCE;
  // That is UCP's fence, which would abort the process on an error. The user's own flush gets it.
  if ((flags & UCT_FLUSH_FLAG_REMOTE) != 0) return UCS_OK;
  const ucs_status_t status = flush_drops_error_ ? origin_.error : origin_.take_error();
  // In UCP, another lane's completion would overwrite a status that is only returned.
  if (completion != nullptr) uct_completion_update_status(completion, status);
  return status;
}

ucs_status_t Endpoint::cancel() {
  if (failure_ == UCS_OK) failure_ = UCS_ERR_CANCELED;
  reported_ = true;
  update_hold();
  if (!stop_copying()) return UCS_ERR_NO_RESOURCE;
  close_now();
  return UCS_OK;
}

// A copy within a GPU may be waiting behind the application's kernels, and closing would wait for it.
bool Endpoint::stop_copying() {
  if (origin_.copies != 0) wire().engine().stop(*link_, &origin_, failure_);
  return origin_.copies == 0;
}

void Endpoint::close_now() {
  if (failure_ == UCS_OK) failure_ = UCS_ERR_CANCELED;
  reported_ = true;
  update_hold();
  wire().deferred_.run_completions();
  close(failure_);
  origin_.take_error();
}

void Endpoint::fence_staged() {
  fenced_ = is_staging() || origin_.lost_put != UCS_OK;
  update_hold();
}

unsigned Endpoint::attend() {
  if (failure_ == UCS_OK || reported_) return dispatch_pending();
  if (!stop_copying()) return 0;
  const bool loses_transfers = is_staging();
  close(failure_);
  reported_ = true;
  origin_.take_error();  // what came after the failure is part of it
  if (destroyed_) return 1;
  // A peer that has merely left is ordinary at the end of a job.
  const bool ordinary = failure_ == UCS_ERR_CONNECTION_RESET;
  const std::string cause = std::move(failure_cause_);
  const bool handled = wire().report_failure(*this, failure_);
  if (loses_transfers && !handled && !has_kept_failure_) wire().engine().keep_error(failure_);
  log::at(ordinary && handled ? log::Level::diag : log::Level::error, "{}", cause);
  return 1;
}

unsigned Endpoint::dispatch_pending() {
  unsigned count = 0;
  dispatching_ = true;
  update_hold();
  // A request may queue itself again, so one pass is all that they get.
  for (std::size_t left = pending_.size();
       left > 0 && !pending_.empty() && (failure_ == UCS_OK || reported_);) {
    // Off the queue first: a request that finishes is freed by its callback.
    uct_pending_req_t* request = pending_.pop().request;
    const ucs_status_t status = request->func(request);
    if (status != UCS_OK && !destroyed_) pending_.push_front(*new (request->priv) Pending{nullptr, request});
    if (status != UCS_OK && status != UCS_INPROGRESS) break;
    if (status == UCS_OK) --left;
    ++count;
  }
  dispatching_ = false;
  update_hold();
  return count;
}

}  // namespace skua::wire
