#include "base/verbs/device.h"

#include <algorithm>
#include <span>
#include <string_view>

#include "base/log.h"

namespace skua::verbs {
namespace {

class DeviceList {
 public:
  DeviceList() : devices_(ibv_get_device_list(&count_)) {}
  DeviceList(const DeviceList&) = delete;
  DeviceList& operator=(const DeviceList&) = delete;
  ~DeviceList() {
    if (devices_ != nullptr) ibv_free_device_list(devices_);
  }

  Result<std::span<ibv_device*>> all() const {
    if (devices_ == nullptr) return failure("ibv_get_device_list", errno);
    return std::span(devices_, count_);
  }

 private:
  int count_ = 0;
  ibv_device** devices_;
};

bool processor_wants_relaxed_ordering() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

Result<std::vector<std::string>> Device::names() {
  const DeviceList list;
  const auto devices = list.all();
  SKUA_TRY(devices);
  std::vector<std::string> names;
  for (const ibv_device* device : *devices) {
    // A ConnectX-8 lists its planes for subnet management under such names.
    const bool manages = std::string_view(device->name).starts_with("smi");
    if (device->transport_type == IBV_TRANSPORT_IB && !manages) names.emplace_back(device->name);
  }
  std::ranges::sort(names);
  return names;
}

Result<> Device::open(const std::string& name, const Options& options) {
  // Older kernels need it to keep registered pages with the parent. It fails only when it comes too late.
  ibv_fork_init();
  name_ = name;
  relaxed_ordering_ = options.relaxed_ordering == UCS_CONFIG_AUTO ? processor_wants_relaxed_ordering()
                                                                  : options.relaxed_ordering == UCS_CONFIG_ON;
  const DeviceList list;
  const auto devices = list.all();
  SKUA_TRY(devices);
  for (ibv_device* device : *devices) {
    if (name == device->name) return start(device, options);
  }
  return fail(UCS_ERR_NO_DEVICE, "libibverbs does not list {}", name);
}

Result<> Device::start(ibv_device* device, const Options& options) {
  SKUA_TRY(adopt(context_, ibv_open_device(device), "ibv_open_device"));
  SKUA_TRY(checked(ibv_query_device(context(), &limits_), "ibv_query_device"));
  SKUA_TRY(adopt(pd_, ibv_alloc_pd(context()), "ibv_alloc_pd"));
  // A driver that has the call goes as far as to look at the descriptor.
  const auto refused = register_dmabuf(-1, 0, 0, 1, IBV_ACCESS_LOCAL_WRITE);
  const int error = refused ? 0 : refused.error().system_error;
  if (error == EBADF || error == EOPNOTSUPP || error == EPROTONOSUPPORT) imports_dmabuf_ = error == EBADF;
  if (options.data_direct != UCS_CONFIG_OFF) data_direct_ = DataDirect::of(context());
  return {};
}

Result<Owned<ibv_mr>> Device::register_pointer(std::uintptr_t address, std::size_t length,
                                               unsigned access) const {
  Owned<ibv_mr> region;
  SKUA_TRY(adopt(region, ibv_reg_mr_iova2(pd(), reinterpret_cast<void*>(address), length, address, access),
                 "ibv_reg_mr"));
  return region;
}

Result<Owned<ibv_mr>> Device::register_dmabuf(int fd, std::uint64_t offset, std::uintptr_t address,
                                              std::size_t length, unsigned access) const {
  Owned<ibv_mr> region;
  SKUA_TRY(adopt(region, ibv_reg_dmabuf_mr(pd(), offset, length, address, fd, static_cast<int>(access)),
                 "ibv_reg_dmabuf_mr"));
  return region;
}

bool Device::has_data_direct_to(const md::Allocation& gpu) const {
  return data_direct_ && data_direct_->is_beside(gpu.runtime->devices()[gpu.device].pci_address);
}

Owned<ibv_mr> Device::register_data_direct(const md::Allocation& gpu, std::uintptr_t address,
                                           std::size_t length, unsigned access) const {
  if (!data_direct_ || !has_data_direct_to(gpu)) return nullptr;
  const auto dmabuf = gpu.runtime->export_pcie_dmabuf(gpu, address, length);
  auto region =
      dmabuf ? data_direct_->register_dmabuf(pd(), (*dmabuf)->fd, (*dmabuf)->offset, address, length, access)
             : dmabuf.error();
  if (region) return std::move(*region);
  if (log::first_time("no Data Direct: " + name_ + region.error().message)) {
    log::diag("{} cannot use its Data Direct function, and tries its own: {}", name_, region.error().message);
  }
  return nullptr;
}

}  // namespace skua::verbs
