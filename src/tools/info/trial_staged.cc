#include <ucp/api/ucp.h>

#include <chrono>
#include <cstdlib>

#include "base/counters.h"
#include "tools/info/trials.h"
#include "tools/info/ucx_side.h"

// The child process ends right after this trial, so UCP's objects are left to the exit.
namespace skua::info {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::size_t kFirstBytes = std::size_t{1} << 20;
constexpr std::size_t kMostBytes = std::size_t{64} << 20;
constexpr Seconds kLongPut{0.05};
constexpr Seconds kMeasuredTime{0.2};

Result<> check(ucs_status_t status, const char* call) {
  if (status == UCS_OK) return {};
  return fail(status, "{} failed: {}", call, ucs_status_string(status));
}

// Two workers of one process, with a key to the second one's buffer.
class Link {
 public:
  Result<> connect(void* target) {
    ucp_params_t wanted{};
    wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
    wanted.features = UCP_FEATURE_RMA;
    ucp_context_h context = nullptr;
    SKUA_TRY(check(ucp_init(&wanted, nullptr, &context), "ucp_init"));
    const ucp_worker_params_t plain{};
    for (ucp_worker_h& worker : workers_)
      SKUA_TRY(check(ucp_worker_create(context, &plain, &worker), "ucp_worker_create"));

    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    SKUA_TRY(check(ucp_worker_get_address(workers_[1], &address, &length), "ucp_worker_get_address"));
    ucp_ep_params_t peer{};
    peer.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    peer.address = address;
    SKUA_TRY(check(ucp_ep_create(workers_[0], &peer, &endpoint_), "ucp_ep_create"));

    ucp_mem_map_params_t range{};
    range.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    range.address = target_ = target;
    range.length = kMostBytes;
    ucp_mem_h memory = nullptr;
    SKUA_TRY(check(ucp_mem_map(context, &range, &memory), "ucp_mem_map"));
    void* packed = nullptr;
    SKUA_TRY(check(ucp_rkey_pack(context, memory, &packed, &length), "ucp_rkey_pack"));
    return check(ucp_ep_rkey_unpack(endpoint_, packed, &key_), "ucp_ep_rkey_unpack");
  }

  // How long it takes until the bytes are in place.
  Result<Seconds> put(const void* source, std::size_t length) {
    const auto start = Clock::now();
    const ucp_request_param_t plain{};
    SKUA_TRY(
        wait(ucp_put_nbx(endpoint_, source, length, reinterpret_cast<std::uintptr_t>(target_), key_, &plain),
             "ucp_put_nbx"));
    SKUA_TRY(wait(ucp_ep_flush_nbx(endpoint_, &plain), "ucp_ep_flush_nbx"));
    return Seconds(Clock::now() - start);
  }

 private:
  Result<> wait(ucs_status_ptr_t request, const char* call) {
    if (!UCS_PTR_IS_PTR(request)) return check(UCS_PTR_STATUS(request), call);
    ucs_status_t status = UCS_OK;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
      for (ucp_worker_h worker : workers_) ucp_worker_progress(worker);
    }
    ucp_request_free(request);
    return check(status, call);
  }

  ucp_worker_h workers_[2] = {};
  ucp_ep_h endpoint_ = nullptr;
  ucp_rkey_h key_ = nullptr;
  void* target_ = nullptr;
};

// Finds a length that suits the wire's speed, and repeats it.
Result<std::size_t> measure(Link& link, const void* source, Trial& trial) {
  SKUA_TRY(link.put(source, kFirstBytes));  // connects
  std::size_t length = kFirstBytes;
  for (; length < kMostBytes; length *= 4) {
    const auto time = link.put(source, length);
    SKUA_TRY(time);
    if (*time > kLongPut) break;
  }
  Seconds total{};
  double bytes = 0;
  for (; total < kMeasuredTime; bytes += static_cast<double>(length)) {
    const auto time = link.put(source, length);
    SKUA_TRY(time);
    total += *time;
  }
  trial.gb_per_s = bytes / total.count() / 1e9;
  return length;
}

Result<> run(Trial& trial, Trial::Outcome& outcome, const Announce& announce) {
  const std::string wire = trial.nic.empty() ? "skua_shm" : "skua_rc";
  setenv("UCX_TLS", fmt::format("{},skua_{}", wire, trial.vendor).c_str(), 1);
  setenv("UCX_NET_DEVICES", trial.nic.empty() ? "all" : trial.nic.c_str(), 1);
  setenv("UCX_SKUA_ROUTES", "staged", 1);
  announce("setting up staging over " + wire);
  load_plugins();
  // Never freed: UCP still holds them.
  const auto& source = *new Result<GpuBuffer>(GpuBuffer::allocate(trial, kMostBytes));
  SKUA_TRY(source);
  const auto& target = *new Result<GpuBuffer>(GpuBuffer::allocate(trial, kMostBytes));
  SKUA_TRY(target);
  auto wanted = make_pattern(kMostBytes, 1);
  SKUA_TRY(source->copy(md::Direction::to_device, wanted));
  Link link;
  SKUA_TRY(link.connect(target->address()));

  outcome = Trial::Outcome::fault;
  announce("staging over " + wire);
  const auto length = measure(link, source->address(), trial);
  SKUA_TRY(length);
  std::vector<std::byte> found(*length);
  SKUA_TRY(target->copy(md::Direction::to_host, found));
  SKUA_TRY(compare(found, std::span(wanted).first(*length), "a staged put"));
  outcome = Trial::Outcome::undecided;
  if (Counters::totals()[static_cast<std::size_t>(Counter::staged_bytes)] < *length)
    return fail(UCS_ERR_UNSUPPORTED, "UCX did not use {}'s staging", wire);
  outcome = Trial::Outcome::verified;
  return {};
}

}  // namespace

void try_staged(Trial& trial, const Announce& announce) {
  auto outcome = Trial::Outcome::undecided;
  if (const auto done = run(trial, outcome, announce); !done) {
    trial.detail = done.error().message;
    trial.gb_per_s = 0;
  }
  trial.outcome = outcome;
}

}  // namespace skua::info
