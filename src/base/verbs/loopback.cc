#include "base/verbs/loopback.h"

#include <chrono>
#include <thread>

#include "base/verbs/queue_pair.h"

namespace skua::verbs {
namespace {

constexpr unsigned kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
constexpr double kTimeout = 4;  // seconds; within the time that skua_info gives a trial

class VerbsLoopback final : public Loopback {
 public:
  Result<> open(const std::string& nic) {
    options_.timeout = kTimeout;
    options_.read_depth = 1;
    return device_.open(nic, options_);
  }

  std::optional<bool> imports_dmabuf() const override { return device_.imports_dmabuf(); }

  Result<> register_gpu(const md::Allocation& gpu, void* address, std::size_t length,
                        const md::Dmabuf* dmabuf) override {
    gpu_address_ = reinterpret_cast<std::uintptr_t>(address);
    if (dmabuf != nullptr) gpu_region_ = device_.register_data_direct(gpu, gpu_address_, length, kAccess);
    if (gpu_region_) return {};
    auto region = dmabuf == nullptr
                      ? device_.register_pointer(gpu_address_, length, kAccess)
                      : device_.register_dmabuf(dmabuf->fd, dmabuf->offset, gpu_address_, length, kAccess);
    SKUA_TRY(region);
    gpu_region_ = std::move(*region);
    return {};
  }

  Result<std::span<std::byte>> connect(unsigned port_number, std::size_t length) override {
    host_.resize(length);
    auto region = device_.register_pointer(host_address(), length, IBV_ACCESS_LOCAL_WRITE);
    if (!region) {
      const Error& error = region.error();
      return Error{error.status, "for host memory, " + error.message, error.system_error};
    }
    host_region_ = std::move(*region);
    const auto port = Port::open(device_, fmt::format("{}:{}", device_.name(), port_number), options_);
    SKUA_TRY(port);
    SKUA_TRY(connect_to_self(port_.emplace(*port)));
    return std::span(host_);
  }

  Result<> write(std::size_t offset) override { return transfer(IBV_WR_RDMA_WRITE, "write", offset); }
  Result<> read(std::size_t offset) override { return transfer(IBV_WR_RDMA_READ, "read", offset); }

 private:
  std::uintptr_t host_address() const { return reinterpret_cast<std::uintptr_t>(host_.data()); }

  Result<> connect_to_self(const Port& port) {
    SKUA_TRY(adopt(completions_, ibv_create_cq(device_.context(), 4, nullptr, nullptr, 0), "ibv_create_cq"));
    ibv_qp_init_attr wanted{};
    wanted.send_cq = wanted.recv_cq = completions_.get();
    wanted.cap = {1, 1, 1, 1, 0};
    SKUA_TRY(queue_pair_.open(port, wanted));
    const PortAddress& own = port.address();
    const auto path = port.address_vector({own.gids.front(), own.gids.front(), own.lid});
    SKUA_TRY(path);
    SKUA_TRY(queue_pair_.connect(queue_pair_.address(), *path));
    if (queue_pair_.address().read_depth == 0)
      return fail(UCS_ERR_EXCEEDS_LIMIT, "other processes hold all responder slots of {}", device_.name());
    return queue_pair_.start_sending(1);
  }

  Result<> transfer(ibv_wr_opcode opcode, const char* what, std::size_t offset) {
    ibv_sge local{host_address(), static_cast<std::uint32_t>(host_.size()), host_region_->lkey};
    ibv_send_wr request{};
    request.sg_list = &local;
    request.num_sge = 1;
    request.opcode = opcode;
    request.send_flags = IBV_SEND_SIGNALED;
    request.wr.rdma = {gpu_address_ + offset, gpu_region_->rkey};
    ibv_send_wr* refused = nullptr;
    SKUA_TRY(checked(ibv_post_send(queue_pair_.get(), &request, &refused), "ibv_post_send"));

    ibv_wc completion{};
    int count = 0;
    // The parent process keeps the time limit.
    while ((count = ibv_poll_cq(completions_.get(), 1, &completion)) == 0)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    if (count < 0) return fail(UCS_ERR_IO_ERROR, "ibv_poll_cq failed");
    if (completion.status == IBV_WC_SUCCESS) return {};
    return fail(UCS_ERR_IO_ERROR, "an RDMA {} ended with status {} ({})", what,
                static_cast<int>(completion.status), ibv_wc_status_str(completion.status));
  }

  Options options_ = Options::table().read().with_site_settings();
  std::vector<std::byte> host_;
  std::uintptr_t gpu_address_ = 0;
  Device device_;
  std::optional<Port> port_;
  Owned<ibv_mr> gpu_region_;
  Owned<ibv_mr> host_region_;
  Owned<ibv_cq> completions_;
  QueuePair queue_pair_;
};

Result<std::unique_ptr<Loopback>> open_loopback(const std::string& nic) {
  auto loopback = std::make_unique<VerbsLoopback>();
  SKUA_TRY(loopback->open(nic));
  return std::unique_ptr<Loopback>(std::move(loopback));
}

}  // namespace

const Probe* skua_verbs_probe() {
  static constexpr Probe kProbe{Device::names, open_loopback};
  return &kProbe;
}

}  // namespace skua::verbs
