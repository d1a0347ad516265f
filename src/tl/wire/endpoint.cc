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
  update_hold();
  wire().attend_to(*this);
}

void Endpoint::destroy() {
  destroyed_ = true;
  pending_ = {};
  const bool used = link_ != nullptr || listed_ || has_staged_;
  cancel();
  // One that was never used may be destroyed on UCP's asynchronous thread.
  if (!used) {
    delete this;
    return;
  }
  wire().forget_staging(*this);
  wire().attend_to(*this);
}

ucs_status_t Endpoint::admit_slowly() {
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

Result<md::Access> Endpoint::access_to(const uct_iov_t& iov) {
  if (iov.memh == UCT_MEM_HANDLE_NULL) {
    return skua::fail(UCS_ERR_INVALID_PARAM, "a zero-copy buffer has no memory handle");
  }
  if (iov.count > 1 && iov.stride != iov.length) {
    return skua::fail(UCS_ERR_UNSUPPORTED, "a zero-copy buffer must be contiguous");
  }
  auto access =
      wire().registry().access(*static_cast<md::Registration*>(iov.memh),
                               reinterpret_cast<std::uintptr_t>(iov.buffer), iov.length * iov.count);
  if (!access && link_ != nullptr) wire().engine_for(*this).complain(*link_, access.error());
  return access;
}

ucs_status_t Endpoint::stage(bool is_put, const uct_iov_t& iov, const md::Access& access,
                             std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  const transfer::LocalBuffer here{reinterpret_cast<std::uintptr_t>(iov.buffer), iov.length * iov.count,
                                   access};
  const transfer::RemoteBuffer there{remote, md::RemoteKey(key)};
  transfer::Engine& engine = wire().engine_for(*this);
  return is_put ? engine.put(*link_, here, there, completion) : engine.get(*link_, here, there, completion);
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
  return wire().engine_for(*this).put_packed(*link_, pack, argument, {remote, md::RemoteKey(key)});
}

ucs_status_t Endpoint::stage_get_bcopy(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                                       std::uint64_t remote, uct_rkey_t key, uct_completion_t* completion) {
  if (length > transfer::kMaxBuffered) return log::report(too_long("get", length, transfer::kMaxBuffered));
  if (length == 0) return UCS_OK;
  return wire().engine_for(*this).get_unpacked(*link_, unpack, argument, length, {remote, md::RemoteKey(key)},
                                               completion);
}

ucs_status_t Endpoint::flush_staged() {
  if (const ucs_status_t status = admit(); status != UCS_OK) return status;
  if (is_staging()) return UCS_ERR_NO_RESOURCE;
  return link_ != nullptr ? link_->take_unreported_error() : UCS_OK;
}

ucs_status_t Endpoint::cancel() {
  if (failure_ == UCS_OK) failure_ = UCS_ERR_CANCELED;
  reported_ = true;
  update_hold();
  close(failure_);
  return UCS_OK;
}

void Endpoint::fence_staged() {
  fenced_ = is_staging();
  update_hold();
}

unsigned Endpoint::attend() {
  if (failure_ == UCS_OK || reported_) return dispatch_pending();
  close(failure_);
  reported_ = true;
  if (destroyed_) return 1;
  // A peer that has merely left is ordinary at the end of a job.
  const bool ordinary = failure_ == UCS_ERR_CONNECTION_RESET;
  const std::string cause = std::move(failure_cause_);
  const bool handled = wire().report_failure(*this, failure_);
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
