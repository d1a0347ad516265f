#include "base/ucx/interface.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "base/log.h"
#include "base/ucx/boundary.h"
#include "base/ucx/older.h"

namespace skua::ucx {
namespace {

Interface& self(uct_iface_h interface) { return *static_cast<Interface*>(interface); }

ucs_status_t drop_message(void* /*argument*/, void* /*data*/, std::size_t length, unsigned /*flags*/) {
  log::warn("dropped an active message of {} bytes that has no handler", length);
  return UCS_OK;
}

ucs_status_t query(uct_iface_h interface, uct_iface_attr_t* attributes) {
  return guarded([&] {
    std::memset(attributes, 0, sizeof *attributes);
    attributes->max_num_eps = SIZE_MAX;
    attributes->dev_num_paths = 1;
    reinterpret_cast<ucs_sys_device_t*>(attributes)[abi::kControlDeviceOffset] = UCS_SYS_DEVICE_ID_UNKNOWN;
    self(interface).describe(*attributes);
    return UCS_OK;
  });
}

ucs_status_t estimate(uct_iface_h interface, abi::Performance* answer) {
  using abi::Performance;
  uct_iface_attr_t attributes;
  if (const ucs_status_t status = query(interface, &attributes); status != UCS_OK) return status;
  const auto has = [&](unsigned field) { return abi::has_field(answer->field_mask, field); };

  CostQuestion question;
  if (has(Performance::kOperation)) question.operation = answer->operation;
  if (has(Performance::kLocalType)) question.local_type = from_running(answer->local_memory_type);
  if (has(Performance::kRemoteType)) question.remote_type = from_running(answer->remote_memory_type);
  if (has(Performance::kLocalDevice)) question.local_device = answer->local_sys_device;
  if (has(Performance::kRemoteDevice)) question.remote_device = answer->remote_sys_device;
  Costs costs{attributes.overhead, 0, attributes.overhead, attributes.latency.c, attributes.bandwidth};
  guarded([&] { self(interface).estimate(question, costs); });
  // UCP sifts lanes without naming an operation. A later error would end the protocol for all lanes.
  if (costs.refused && !has(Performance::kOperation)) return UCS_ERR_UNSUPPORTED;

  if (has(Performance::kPreOverhead)) answer->send_pre_overhead = costs.send_overhead;
  if (has(Performance::kPostOverhead)) answer->send_post_overhead = costs.completion_overhead;
  if (has(Performance::kReceiveOverhead)) answer->recv_overhead = costs.receive_overhead;
  if (has(Performance::kBandwidth)) answer->bandwidth = costs.bandwidth;
  if (has(Performance::kPathBandwidth)) answer->path_bandwidth = costs.bandwidth;
  if (has(Performance::kLatency)) answer->latency = {costs.latency, attributes.latency.m};
  if (has(Performance::kMaxEndpoints)) answer->max_inflight_eps = SIZE_MAX;
  if (has(Performance::kFlags)) answer->flags = 0;
  return UCS_OK;
}

bool on_same_device(const Interface& interface, const PeerAddress& peer) {
  uct_iface_attr_t attributes{};
  interface.describe(attributes);
  std::string own(attributes.device_addr_len, '\0');
  interface.write_device_address(reinterpret_cast<uct_device_addr_t*>(own.data()));
  if (own.empty() || peer.device == nullptr) return own.empty();
  // Not memcmp(), which may read on: a connection manager's address is shorter, and differs in its first
  // byte.
  return std::mismatch(own.begin(), own.end(), reinterpret_cast<const char*>(peer.device)).first == own.end();
}

int reaches(uct_iface_h interface, const abi::ReachParameters* parameters) {
  using Parameters = abi::ReachParameters;
  return guarded([&]() -> int {
    const auto has = [&](unsigned field) { return abi::has_field(parameters->field_mask, field); };
    PeerAddress peer;
    if (has(Parameters::kDevice)) peer.device = parameters->device_addr;
    if (has(Parameters::kInterface)) peer.interface = parameters->iface_addr;
    if (has(Parameters::kDeviceLength)) peer.device_length = parameters->device_addr_length;
    if (has(Parameters::kInterfaceLength)) peer.interface_length = parameters->iface_addr_length;
    const Result<> reached = self(interface).reaches(peer);
    if (!reached && has(Parameters::kInfo) && has(Parameters::kInfoLength)) {
      std::snprintf(parameters->info_string, parameters->info_string_length, "%s",
                    reached.error().message.c_str());
    }
    const bool any_device = !has(Parameters::kScope) || parameters->scope != Parameters::kSameDevice;
    return reached && (any_device || on_same_device(self(interface), peer)) ? 1 : 0;
  });
}

int is_connected(uct_ep_h endpoint, const abi::ConnectedParameters* parameters) {
  using Parameters = abi::ConnectedParameters;
  PeerAddress peer;
  if (abi::has_field(parameters->field_mask, Parameters::kDevice)) peer.device = parameters->device_addr;
  if (abi::has_field(parameters->field_mask, Parameters::kInterface)) peer.interface = parameters->iface_addr;
  return guarded([&]() -> int { return static_cast<Endpoint*>(endpoint)->is_connected_to(peer) ? 1 : 0; });
}

ucs_status_t create_endpoint(const uct_ep_params_t* parameters, uct_ep_h* endpoint) {
  return guarded([&] {
    PeerAddress peer;
    if ((parameters->field_mask & UCT_EP_PARAM_FIELD_DEV_ADDR) != 0) peer.device = parameters->dev_addr;
    if ((parameters->field_mask & UCT_EP_PARAM_FIELD_IFACE_ADDR) != 0)
      peer.interface = parameters->iface_addr;
    if ((parameters->field_mask & UCT_EP_PARAM_FIELD_PATH_INDEX) != 0) peer.path = parameters->path_index;
    auto made = self(parameters->iface).connect(peer);
    if (!made) return log::report(made.error());
    *endpoint = made->release();
    return UCS_OK;
  });
}

ucs_status_t query_more(uct_iface_h interface, void* answer) {
  constexpr std::uint64_t kPutsLists = 1;  // UCT_IFACE_FLAG_V2_PUT_SGL_ZCOPY, a macro that no library shows
  const ucs_status_t status = uct_iface_base_query_v2(interface, answer);
  auto& attributes = *static_cast<abi::InterfaceAttributes*>(answer);
  const auto has = [&](unsigned field) { return abi::has_field(attributes.field_mask, field); };
  const std::size_t most = self(interface).max_put_list();
  if (has(abi::InterfaceAttributes::kMaxPutList)) attributes.max_put_sgl_zcopy_count = most;
  if (has(abi::InterfaceAttributes::kFlags) && most != 0) attributes.cap.flags |= kPutsLists;
  return status;
}

ucs_status_t put_list(uct_ep_h endpoint, void* const* buffers, const std::size_t* lengths,
                      const uct_mem_h* handles, const std::uint64_t* remote_addresses, const uct_rkey_t* keys,
                      const std::size_t* counts, const std::size_t* strides, std::size_t count,
                      uct_completion_t* completion) {
  if (counts != nullptr || strides != nullptr) return UCS_ERR_UNSUPPORTED;
  const WorkerLock::Guard guard(self(endpoint->iface).lock());
  return guarded([&] {
    return static_cast<Endpoint*>(endpoint)->put_list(
        {buffers, lengths, handles, remote_addresses, keys, count}, completion);
  });
}

constexpr abi::InternalOperations kInternalOperations{
    .iface_query_v2 = query_more,
    .iface_estimate_perf = estimate,
    .iface_vfs_refresh = [](uct_iface_h) {},
    .ep_query = Unsupported(),
    .ep_invalidate = Unsupported(),
    .ep_connect_to_ep_v2 = Unsupported(),
    .iface_is_reachable_v2 = reaches,
    .ep_is_connected = is_connected,
    .ep_get_device_ep = Unsupported(),
    .ep_put_sgl_zcopy = put_list,
};

void add_addressing(uct_iface_ops_t& ops) {
  ops.iface_get_device_address = [](uct_iface_h interface, uct_device_addr_t* address) {
    return guarded([&] { return self(interface).write_device_address(address), UCS_OK; });
  };
  ops.iface_get_address = [](uct_iface_h interface, uct_iface_addr_t* address) {
    return guarded([&] { return self(interface).write_address(address), UCS_OK; });
  };
  ops.iface_is_reachable = [](uct_iface_h interface, const uct_device_addr_t* device,
                              const uct_iface_addr_t* address) {
    return guarded([&]() -> int { return self(interface).reaches({device, address}) ? 1 : 0; });
  };
  ops.ep_create = create_endpoint;
  ops.ep_destroy = [](uct_ep_h endpoint) { guarded([&] { static_cast<Endpoint*>(endpoint)->destroy(); }); };
  ops.ep_get_address = Unsupported();
  ops.ep_connect_to_ep = Unsupported();
}

[[gnu::noinline]] unsigned progress_after_pause(Interface& interface) noexcept {
  const auto found = interface.lock().take_or_ask();
  if (!found) return 0;
  const bool was_marked = *found == WorkerLock::kMarked;
  const unsigned resumed = was_marked ? guarded([&] { return interface.resume(); }) : 0;
  const unsigned count = resumed + guarded([&] { return interface.progress(); });
  interface.lock().leave(was_marked ? WorkerLock::kFree : *found);
  return count;
}

unsigned run_progress(void* argument) noexcept {
  Interface& interface = *static_cast<Interface*>(argument);
  WorkerLock& lock = interface.lock();
  if (!lock.try_take(WorkerLock::kFree)) [[unlikely]]
    return progress_after_pause(interface);
  const unsigned count = guarded([&] { return interface.progress(); });
  lock.leave(WorkerLock::kFree);
  return count;
}

void add_control(uct_iface_ops_t& ops) {
  ops.iface_query = query;
  ops.iface_close = [](uct_iface_h interface) { guarded([&] { self(interface).destroy(); }); };
  ops.iface_progress = [](uct_iface_h interface) { return run_progress(&self(interface)); };
  ops.iface_flush = [](uct_iface_h interface, unsigned flags, uct_completion_t* completion) {
    if (completion != nullptr) return UCS_ERR_UNSUPPORTED;
    WorkerLock::Guard guard(self(interface).lock());
    return guarded([&] {
      if (guard.is_outermost() && self(interface).prepare_flush()) guard.mark();
      return self(interface).flush(flags);
    });
  };
  ops.iface_fence = [](uct_iface_h interface, unsigned) {
    const WorkerLock::Guard guard(self(interface).lock());
    return guarded([&] { return self(interface).fence(); });
  };
  ops.iface_event_fd_get = [](uct_iface_h interface, int* fd) {
    *fd = self(interface).event_fd();
    return *fd >= 0 ? UCS_OK : UCS_ERR_UNSUPPORTED;
  };
  ops.iface_event_arm = [](uct_iface_h interface, unsigned events) {
    const WorkerLock::Guard guard(self(interface).lock());
    self(interface).stay_alert();
    // UCP aborts on any answer but "armed" and "busy".
    return guarded([&] { return self(interface).arm(events); }) == UCS_OK ? UCS_OK : UCS_ERR_BUSY;
  };
}

}  // namespace

Interface::Interface(const InterfaceArguments& arguments, const uct_iface_ops_t& data_path)
    : abi::Interface{} {
  ops = data_path;
  add_addressing(ops);
  add_control(ops);
  ops.iface_progress_enable = [](uct_iface_h interface, unsigned flags) {
    self(interface).set_progress(flags & ~UCT_PROGRESS_THREAD_SAFE, 0);
  };
  ops.iface_progress_disable = [](uct_iface_h interface, unsigned flags) {
    self(interface).set_progress(0, flags);
  };
  internal_ops = in_running_layout(kInternalOperations);
  md = arguments.domain;
  worker = arguments.worker;
  for (abi::MessageHandler& handler : am) handler = {drop_message, nullptr, UCT_CB_FLAG_ASYNC};
  config = {3, {UCT_ALLOC_METHOD_MD, UCT_ALLOC_METHOD_MMAP, UCT_ALLOC_METHOD_HEAP}};

  const uct_iface_params_t& parameters = arguments.parameters;
  if ((parameters.field_mask & UCT_IFACE_PARAM_FIELD_ERR_HANDLER) != 0) on_failure_ = parameters.err_handler;
  if ((parameters.field_mask & UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG) != 0) {
    on_failure_argument_ = parameters.err_handler_arg;
  }
}

Interface::~Interface() {
  if (progress_id_ != UCS_CALLBACKQ_ID_NULL) ucs_callbackq_remove_safe(&worker->progress_q, progress_id_);
}

void Interface::estimate(const CostQuestion& /*question*/, Costs& /*costs*/) const {}

void Interface::write_device_address(uct_device_addr_t* /*address*/) const {}

bool Interface::report_failure(Endpoint& endpoint, ucs_status_t status) {
  if (on_failure_ == nullptr) return false;
  const ucs_status_t handled = on_failure_(on_failure_argument_, &endpoint, status);
  return handled == UCS_OK || handled == UCS_INPROGRESS;
}

void Interface::keep_progressing(bool keep) {
  {
    const std::lock_guard lock(progress_mutex_);
    kept_ = keep;
  }
  set_progress(0, 0);
}

unsigned Interface::run_progress_lazily(void* argument) noexcept {
  constexpr std::uint64_t kAlertCalls = 8192;
  constexpr std::uint64_t kCallsPerPoll = 16;
  Interface& interface = *static_cast<Interface*>(argument);
  const std::uint64_t idle = interface.idle_calls_.load(std::memory_order_relaxed) + 1;
  interface.idle_calls_.store(idle, std::memory_order_relaxed);
  if (idle > kAlertCalls && idle % kCallsPerPoll != 0 && interface.lock().is_free()) return 0;
  const unsigned count = run_progress(argument);
  if (count != 0) interface.stay_alert();
  return count;
}

void Interface::set_progress(unsigned enable, unsigned disable) {
  const std::lock_guard lock(progress_mutex_);
  enabled_ = (enabled_ | enable) & ~disable;
  const bool wanted = (enabled_ != 0 && !only_when_kept_) || kept_;
  if (wanted && progress_id_ == UCS_CALLBACKQ_ID_NULL) {
    progress_id_ =
        ucs_callbackq_add_safe(&worker->progress_q, is_lazy_ ? run_progress_lazily : run_progress, this);
  } else if (!wanted && progress_id_ != UCS_CALLBACKQ_ID_NULL) {
    ucs_callbackq_remove_safe(&worker->progress_q, std::exchange(progress_id_, UCS_CALLBACKQ_ID_NULL));
  }
}

}  // namespace skua::ucx
