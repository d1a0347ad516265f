#include "tools/info/ucp_end.h"

#include <sched.h>

#include <cstring>
#include <memory>
#include <span>

#include "base/counters.h"
#include "base/ucx/instance.h"

namespace skua::info {
namespace {

Result<> check(ucs_status_t status, const char* call) {
  if (status == UCS_OK) return {};
  return fail(status, "{} failed: {}", call, ucs_status_string(status));
}

Result<> copy_into(std::span<std::byte> room, const void* bytes, std::size_t length) {
  if (length > room.size()) return fail(UCS_ERR_EXCEEDS_LIMIT, "UCP's address or key has {} bytes", length);
  std::memcpy(room.data(), bytes, length);
  return {};
}

}  // namespace

Result<ucp_context_h> open_context(const std::string& transports, const std::string& net_devices,
                                   Route route) {
  ucp_config_t* config = nullptr;
  SKUA_TRY(check(ucp_config_read(nullptr, nullptr, &config), "ucp_config_read"));
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, ucp_config_release);
  for (const auto& [name, value] : {std::pair{"TLS", transports.c_str()},
                                    {"NET_DEVICES", net_devices.c_str()},
                                    {"SKUA_ROUTES", name_of(route)}}) {
    SKUA_TRY(check(ucp_config_modify(config, name, value), "ucp_config_modify"));
  }
  ucp_params_t wanted{};
  wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
  wanted.features = UCP_FEATURE_RMA;
  ucp_context_h context = nullptr;
  // UCP warns if a program asks for a later API than its own.
  SKUA_TRY(check(ucp_init_version(1, ucx::kOldestMinor, &wanted, config, &context), "ucp_init"));
  return context;
}

UcpEnd::~UcpEnd() {
  if (key_ != nullptr) ucp_rkey_destroy(key_);
  if (worker_ != nullptr) ucp_worker_destroy(worker_);  // and its endpoint
  if (memory_ != nullptr) ucp_mem_unmap(context_, memory_);
}

Result<> UcpEnd::create_worker() {
  const ucp_worker_params_t plain{};
  return check(ucp_worker_create(context_, &plain, &worker_), "ucp_worker_create");
}

Result<UcpEnd::RemoteBuffer> UcpEnd::offer(void* buffer, std::size_t length) {
  SKUA_TRY(create_worker());
  RemoteBuffer remote{{}, {}, reinterpret_cast<std::uintptr_t>(buffer)};
  ucp_address_t* address = nullptr;
  std::size_t size = 0;
  SKUA_TRY(check(ucp_worker_get_address(worker_, &address, &size), "ucp_worker_get_address"));
  const Result<> address_fits = copy_into(remote.worker, address, size);
  ucp_worker_release_address(worker_, address);
  SKUA_TRY(address_fits);

  ucp_mem_map_params_t range{};
  range.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  range.address = buffer;
  range.length = length;
  SKUA_TRY(check(ucp_mem_map(context_, &range, &memory_), "ucp_mem_map"));
  void* packed = nullptr;
  SKUA_TRY(check(ucp_rkey_pack(context_, memory_, &packed, &size), "ucp_rkey_pack"));
  const Result<> key_fits = copy_into(remote.key, packed, size);
  ucp_rkey_buffer_release(packed);
  SKUA_TRY(key_fits);
  return remote;
}

Result<> UcpEnd::connect(const RemoteBuffer& remote) {
  SKUA_TRY(create_worker());
  ucp_ep_params_t peer{};
  // Not in peer-failure mode, where UCX 1.18 turns gets into messages.
  peer.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  peer.address = reinterpret_cast<const ucp_address_t*>(remote.worker.data());
  SKUA_TRY(check(ucp_ep_create(worker_, &peer, &endpoint_), "ucp_ep_create"));
  buffer_ = remote.buffer;
  return check(ucp_ep_rkey_unpack(endpoint_, remote.key.data(), &key_), "ucp_ep_rkey_unpack");
}

Result<> UcpEnd::put(const void* source, std::size_t length) {
  const ucp_request_param_t plain{};
  SKUA_TRY(wait(ucp_put_nbx(endpoint_, source, length, buffer_, key_, &plain), "ucp_put_nbx"));
  return wait(ucp_ep_flush_nbx(endpoint_, &plain), "ucp_ep_flush_nbx");
}

Result<> UcpEnd::get(void* destination, std::size_t length) {
  const ucp_request_param_t plain{};
  return wait(ucp_get_nbx(endpoint_, destination, length, buffer_, key_, &plain), "ucp_get_nbx");
}

void UcpEnd::progress() const {
  if (ucp_worker_progress(worker_) == 0) sched_yield();
}

Result<> UcpEnd::wait(ucs_status_ptr_t request, const char* call) {
  if (!UCS_PTR_IS_PTR(request)) return check(UCS_PTR_STATUS(request), call);
  const std::unique_ptr<void, void (*)(void*)> owner(request, ucp_request_free);
  while (ucp_request_check_status(request) == UCS_INPROGRESS) {
    progress();
    SKUA_TRY(meanwhile_());
  }
  return check(ucp_request_check_status(request), call);
}

std::uint64_t bytes_moved(Route route) {
  return Counters::totals()[static_cast<std::size_t>(bytes_counter(route))];
}

}  // namespace skua::info
