// KV-cache blocks over UCP, with the calls and settings of NIXL's UCX backend.
#include <ucp/api/ucp.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "grid/work.h"

namespace skua::bench {
namespace {

constexpr std::pair<const char*, const char*> kSettings[] = {
    {"ADDRESS_VERSION", "v2"},
    {"RNDV_THRESH", "inf"},
    {"MAX_RMA_RAILS", "2"},
#if UCP_API_MINOR >= 22
    {"RNDV_PIPELINE_ERROR_HANDLING", "y"},
#endif
};

void require(ucs_status_t status, const char* call) {
  if (status != UCS_OK) throw std::runtime_error(std::string(call) + ": " + ucs_status_string(status));
}

class Kv : public Work {
 public:
  Kv() {
    ucp_config_t* config = nullptr;
    require(ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
    for (const auto& [name, value] : kSettings) {
      if (std::getenv((std::string("UCX_") + name).c_str()) == nullptr)
        require(ucp_config_modify(config, name, value), name);
    }
    ucp_params_t params{};
    params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    params.features =
        UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
#if UCP_API_MINOR >= 21
    params.features |= UCP_FEATURE_DEVICE;
#endif
    require(ucp_init(&params, config, &context_), "ucp_init");
    ucp_config_release(config);
    ucp_worker_params_t worker{};
    worker.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    worker.thread_mode = UCS_THREAD_MODE_MULTI;
    require(ucp_worker_create(context_, &worker, &worker_), "ucp_worker_create");
  }

  ~Kv() override {
    ucp_worker_destroy(worker_);
    ucp_cleanup(context_);
  }

  std::string version() const override { return ""; }
  void progress() override { ucp_worker_progress(worker_); }

  void connect(Team& team, Kernel*) override {
    team_ = &team;
    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    require(ucp_worker_get_address(worker_, &address, &length), "ucp_worker_get_address");
    const auto theirs = swap(address, length);
    ucp_worker_release_address(worker_, address);
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.address = reinterpret_cast<const ucp_address_t*>(theirs.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = [](void*, ucp_ep_h, ucs_status_t) {};  // the requests report it
    require(ucp_ep_create(worker_, &params, &endpoint_), "ucp_ep_create");
    flush();
  }

  void disconnect() override {
    const ucp_request_param_t none{};
    wait(ucp_ep_close_nbx(endpoint_, &none));
    team_->barrier();
  }

  void attach(Payload& payload, Team& team) override {
    Work::attach(payload, team);
    source_ = share(payload.source);
    destination_ = share(payload.destination);
  }

  void detach() override {
    for (const Region& region : {source_, destination_}) ucp_rkey_destroy(region.key);
    team_->barrier();
    for (const Region& region : {source_, destination_}) ucp_mem_unmap(context_, region.local);
  }

  // The target progresses in the barrier that follows the steps, as NIXL's progress thread would.
  void run(const Step& step, Payload& payload) override {
    if (team_->rank() % 2 != 0) return;
    const bool reading = step.pattern == Pattern::kv_read;
    ucp_request_param_t param{};
    param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND;
    param.memh = reading ? destination_.local : source_.local;
    void* last = nullptr;
    for (const Message& block : step.messages) {
      const std::size_t from = block.from + step.shift;
      void* request = reading ? ucp_get_nbx(endpoint_, payload.destination.data() + block.to, step.size,
                                            source_.remote + from, source_.key, &param)
                              : ucp_put_nbx(endpoint_, payload.source.data() + from, step.size,
                                            destination_.remote + block.to, destination_.key, &param);
      if (UCS_PTR_IS_ERR(request)) require(UCS_PTR_STATUS(request), "posting a block");
      if (request == nullptr) continue;
      // Only the last request is kept: the flush stands for the others.
      if (last != nullptr) ucp_request_free(last);
      last = request;
    }
    flush();
    require(wait(last), "the last block");
  }

 private:
  struct Region {
    ucp_mem_h local = nullptr;
    std::uint64_t remote = 0;
    ucp_rkey_h key = nullptr;
  };

  std::vector<std::byte> swap(const void* mine, std::size_t length) {
    return team_->allgather({static_cast<const std::byte*>(mine), length})[team_->rank() ^ 1];
  }

  Region share(const Buffer& buffer) {
    Region region;
    ucp_mem_map_params_t params{};
    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    params.address = buffer.data();
    params.length = buffer.size();
    require(ucp_mem_map(context_, &params, &region.local), "ucp_mem_map");
    void* packed = nullptr;
    std::size_t length = 0;
    require(ucp_rkey_pack(context_, region.local, &packed, &length), "ucp_rkey_pack");
    require(ucp_ep_rkey_unpack(endpoint_, swap(packed, length).data(), &region.key), "ucp_ep_rkey_unpack");
    ucp_rkey_buffer_release(packed);
    std::memcpy(&region.remote, swap(static_cast<void*>(&params.address), sizeof params.address).data(),
                sizeof region.remote);
    return region;
  }

  ucs_status_t wait(void* request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status = UCS_INPROGRESS;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker_);
    ucp_request_free(request);
    return status;
  }

  void flush() {
    const ucp_request_param_t none{};
    require(wait(ucp_ep_flush_nbx(endpoint_, &none)), "ucp_ep_flush_nbx");
  }

  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  Team* team_ = nullptr;
  Region source_;
  Region destination_;
};

}  // namespace

std::unique_ptr<Work> start_kv() { return std::make_unique<Kv>(); }

}  // namespace skua::bench
