#include "tools/info/loopback.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <thread>
#include <vector>

#include "md/gpu/symbols.h"

#undef ibv_query_port
#undef ibv_reg_mr

// clang-format off
#define SKUA_VERBS(X)                                                                                   \
  X(ibv_get_device_list) X(ibv_free_device_list) X(ibv_open_device) X(ibv_close_device) X(ibv_alloc_pd) \
  X(ibv_dealloc_pd) X(ibv_reg_mr) X(ibv_dereg_mr) X(ibv_create_cq) X(ibv_destroy_cq) X(ibv_create_qp)   \
  X(ibv_modify_qp) X(ibv_destroy_qp) X(ibv_query_port) X(ibv_wc_status_str)
// clang-format on

namespace skua::info {
namespace {

constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

// Finds symbols as the linker would for skua_rc: a preloaded library comes first.
struct GlobalScope {
  template <class Function>
  bool find(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, symbol));
    return function != nullptr;
  }
};

struct Verbs {
  SKUA_VERBS(SKUA_DECLARE_SYMBOL)
  SKUA_DECLARE_SYMBOL(ibv_reg_dmabuf_mr)

  Result<> load() {
    if (dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL) == nullptr)
      return fail(UCS_ERR_NO_DEVICE, "{}", dlerror());
    const GlobalScope library;
    const char* missing = nullptr;
    SKUA_VERBS(SKUA_FIND_REQUIRED_SYMBOL)
    SKUA_FIND_OPTIONAL_SYMBOL(ibv_reg_dmabuf_mr)
    if (missing != nullptr) return fail(UCS_ERR_UNSUPPORTED, "libibverbs lacks {}", missing);
    return {};
  }
} verbs;

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

template <class T>
Result<> adopt(Owned<T>& owner, T* made, const char* call) {
  if (made == nullptr) return system_failure(call, errno);
  owner.reset(made);
  return {};
}

struct DeviceList {
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> owner;
  std::span<ibv_device*> devices;
};

Result<DeviceList> list_devices() {
  SKUA_TRY(verbs.load());
  int count = 0;
  ibv_device** list = verbs.ibv_get_device_list(&count);
  if (list == nullptr) return system_failure("ibv_get_device_list", errno);
  return DeviceList{{list, verbs.ibv_free_device_list}, {list, static_cast<std::size_t>(count)}};
}

class VerbsLoopback final : public Loopback {
 public:
  Result<> open(ibv_device* device) {
    SKUA_TRY(adopt(context_, verbs.ibv_open_device(device), "ibv_open_device"));
    return adopt(domain_, verbs.ibv_alloc_pd(context_.get()), "ibv_alloc_pd");
  }

  // A driver that has the call goes as far as to look at the descriptor.
  std::optional<bool> imports_dmabuf() {
    md::Dmabuf none;
    const auto registered = register_gpu(nullptr, 4096, &none);
    const int error = registered ? 0 : registered.error().system_error;
    if (error == EBADF) return true;
    return error == EOPNOTSUPP || error == EPROTONOSUPPORT ? std::optional(false) : std::nullopt;
  }

  Result<> register_gpu(void* address, std::size_t length, const md::Dmabuf* dmabuf) override {
    gpu_address_ = reinterpret_cast<std::uintptr_t>(address);
    if (dmabuf == nullptr)
      return adopt(gpu_region_, verbs.ibv_reg_mr(domain_.get(), address, length, kAccess), "ibv_reg_mr");
    if (verbs.ibv_reg_dmabuf_mr == nullptr) return system_failure("ibv_reg_dmabuf_mr", EOPNOTSUPP);
    return adopt(
        gpu_region_,
        verbs.ibv_reg_dmabuf_mr(domain_.get(), dmabuf->offset, length, gpu_address_, dmabuf->fd, kAccess),
        "ibv_reg_dmabuf_mr");
  }

  Result<std::span<std::byte>> connect(const host::Port& port, std::size_t length) override {
    host_.resize(length);
    SKUA_TRY(adopt(host_region_,
                   verbs.ibv_reg_mr(domain_.get(), host_.data(), length, IBV_ACCESS_LOCAL_WRITE),
                   "ibv_reg_mr of host memory"));
    SKUA_TRY(
        adopt(completions_, verbs.ibv_create_cq(context_.get(), 4, nullptr, nullptr, 0), "ibv_create_cq"));
    ibv_qp_init_attr shape{};
    shape.send_cq = shape.recv_cq = completions_.get();
    shape.cap = {1, 1, 1, 1, 0};
    shape.qp_type = IBV_QPT_RC;
    shape.sq_sig_all = 1;
    SKUA_TRY(adopt(queue_pair_, verbs.ibv_create_qp(domain_.get(), &shape), "ibv_create_qp"));
    SKUA_TRY(connect_to_self(port));
    return std::span(host_);
  }

  Result<> transfer(md::Direction direction, std::size_t offset) override {
    const bool write = direction == md::Direction::to_device;
    ibv_sge local{reinterpret_cast<std::uintptr_t>(host_.data()), static_cast<std::uint32_t>(host_.size()),
                  host_region_->lkey};
    ibv_send_wr request{};
    request.sg_list = &local;
    request.num_sge = 1;
    request.opcode = write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    request.wr.rdma = {gpu_address_ + offset, gpu_region_->rkey};
    ibv_send_wr* refused = nullptr;
    if (const int error = ibv_post_send(queue_pair_.get(), &request, &refused))
      return system_failure("ibv_post_send", error);

    ibv_wc completion{};
    int count = 0;
    // The parent process keeps the time limit.
    while ((count = ibv_poll_cq(completions_.get(), 1, &completion)) == 0)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    if (count < 0) return fail(UCS_ERR_IO_ERROR, "ibv_poll_cq failed");
    if (completion.status == IBV_WC_SUCCESS) return {};
    return fail(UCS_ERR_IO_ERROR, "an RDMA {} ended with status {} ({})", write ? "write" : "read",
                static_cast<int>(completion.status), verbs.ibv_wc_status_str(completion.status));
  }

 private:
  Result<> connect_to_self(const host::Port& port) {
    ibv_port_attr link{};
    ibv_qp_attr to{};
    to.port_num = to.ah_attr.port_num = static_cast<std::uint8_t>(port.number);
    if (const int error = verbs.ibv_query_port(context_.get(), to.port_num,
                                               reinterpret_cast<_compat_ibv_port_attr*>(&link)))
      return system_failure("ibv_query_port", error);
    to.qp_access_flags = kAccess;
    to.path_mtu = link.active_mtu;
    to.dest_qp_num = queue_pair_->qp_num;
    to.max_rd_atomic = to.max_dest_rd_atomic = 1;
    to.min_rnr_timer = 12;
    to.timeout = 17;   // half a second
    to.retry_cnt = 6;  // Soft-RoCE takes 7 for infinite
    to.ah_attr.dlid = link.lid;
    if (port.gid && (link.lid == 0 || (link.flags & IBV_QPF_GRH_REQUIRED) != 0)) {
      to.ah_attr.is_global = 1;
      to.ah_attr.grh.sgid_index = static_cast<std::uint8_t>(port.gid->index);
      to.ah_attr.grh.hop_limit = 64;
      std::copy(port.gid->address.begin(), port.gid->address.end(), to.ah_attr.grh.dgid.raw);
    }
    const std::pair<ibv_qp_state, int> steps[] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS,
         IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC}};
    for (const auto& [state, fields] : steps) {
      to.qp_state = state;
      if (const int error = verbs.ibv_modify_qp(queue_pair_.get(), &to, IBV_QP_STATE | fields))
        return system_failure("ibv_modify_qp", error);
    }
    return {};
  }

  std::vector<std::byte> host_;
  std::uintptr_t gpu_address_ = 0;
  Owned<ibv_context> context_{nullptr, verbs.ibv_close_device};
  Owned<ibv_pd> domain_{nullptr, verbs.ibv_dealloc_pd};
  Owned<ibv_mr> gpu_region_{nullptr, verbs.ibv_dereg_mr};
  Owned<ibv_mr> host_region_{nullptr, verbs.ibv_dereg_mr};
  Owned<ibv_cq> completions_{nullptr, verbs.ibv_destroy_cq};
  Owned<ibv_qp> queue_pair_{nullptr, verbs.ibv_destroy_qp};
};

}  // namespace

VerbsAnswer ask_verbs() {
  const auto list = list_devices();
  if (!list) return {list.error().message, {}};
  VerbsAnswer answer;
  for (ibv_device* device : list->devices) {
    VerbsLoopback nic;
    const auto opened = nic.open(device);
    answer.nics.push_back(
        {device->name, opened ? "" : opened.error().message, opened ? nic.imports_dmabuf() : std::nullopt});
  }
  return answer;
}

Result<std::unique_ptr<Loopback>> Loopback::open(const std::string& nic) {
  const auto list = list_devices();
  SKUA_TRY(list);
  for (ibv_device* device : list->devices) {
    if (nic != device->name) continue;
    auto loopback = std::make_unique<VerbsLoopback>();
    SKUA_TRY(loopback->open(device));
    return std::unique_ptr<Loopback>(std::move(loopback));
  }
  return fail(UCS_ERR_NO_DEVICE, "libibverbs does not list {}", nic);
}

}  // namespace skua::info
