#include "base/verbs/data_direct.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "base/host/pci.h"

namespace skua::verbs {
namespace {

constexpr int kAccessDataDirect = 1;  // MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT, which older headers lack

// In the very library that serves the device, whatever its file's name. libibverbs never unloads it.
void* provider_symbol(ibv_context* context, const char* name) {
  Dl_info provider{};
  if (dladdr(reinterpret_cast<void*>(context->ops.post_send), &provider) == 0) return nullptr;
  void* library = dlopen(provider.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  void* symbol = dlsym(library, name);
  dlclose(library);
  return symbol;
}

}  // namespace

std::optional<DataDirect> DataDirect::of(ibv_context* context) {
  const auto get_path = reinterpret_cast<int (*)(ibv_context*, char*, std::size_t)>(
      provider_symbol(context, "mlx5dv_get_data_direct_sysfs_path"));
  const auto call = reinterpret_cast<Register>(provider_symbol(context, "mlx5dv_reg_dmabuf_mr"));
  std::array<char, PATH_MAX> path{};
  if (get_path == nullptr || call == nullptr || get_path(context, path.data(), path.size() - 1) != 0)
    return std::nullopt;
  return DataDirect(std::filesystem::path("/sys") / std::filesystem::path(path.data()).relative_path(), call);
}

bool DataDirect::is_beside(const std::string& gpu_pci_address) const {
  std::error_code unknown;
  const auto gpu =
      std::filesystem::canonical(std::filesystem::path(host::kPciDevices) / gpu_pci_address, unknown);
  const auto parting = std::mismatch(gpu.begin(), gpu.end(), folder_.begin(), folder_.end()).first;
  return std::any_of(gpu.begin(), parting,
                     [](const auto& part) { return host::is_pci_address(part.native()); });
}

Result<Owned<ibv_mr>> DataDirect::register_dmabuf(ibv_pd* pd, int fd, std::uint64_t offset,
                                                  std::uintptr_t address, std::size_t length,
                                                  unsigned access) const {
  // The driver takes only a region that starts on a page.
  const std::size_t skew = address % getpagesize();
  Owned<ibv_mr> region;
  SKUA_TRY(adopt(region,
                 register_(pd, offset - skew, length + skew, address - skew, fd, static_cast<int>(access),
                           kAccessDataDirect),
                 "mlx5dv_reg_dmabuf_mr"));
  return region;
}

}  // namespace skua::verbs
