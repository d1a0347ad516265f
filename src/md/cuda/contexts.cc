#include "md/cuda/contexts.h"

#include <algorithm>

namespace skua::md::cuda {

Contexts::Contexts(const Driver& driver, std::span<const CUdevice> gpus)
    : driver_(driver), gpus_(gpus.size()) {
  for (std::size_t index = 0; index < gpus.size(); ++index) gpus_[index].handle = gpus[index];
}

Contexts::~Contexts() {
  for (const Gpu& gpu : gpus_) {
    if (gpu.primary != nullptr && !driver_.process.inherited()) driver_.cuDevicePrimaryCtxRelease(gpu.handle);
  }
}

Result<Context> Contexts::for_memory_at(std::uintptr_t address, int device) {
  if (device >= 0 && primary_is_active(device)) return primary(device, true);
  if (device >= 0 && current_device() == device) return current();
  for (int other = 0; other < std::ssize(gpus_); ++other) {
    if (!primary_is_active(other) && current_device() != other) continue;
    auto context = on(other);
    if (context && has_access(driver_, context->handle, address)) return context;
  }
  return Context{};
}

Result<Context> Contexts::on(int device) {
  const bool active = primary_is_active(device);
  return !active && current_device() == device ? current() : primary(device, active);
}

Result<Context> Contexts::primary(int device, bool active) {
  Gpu& gpu = gpus_[device];
  CUcontext primary = gpu.primary;
  if (primary == nullptr || !active) {  // cudaDeviceReset ends it however often it was retained
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuDevicePrimaryCtxRetain, &primary, gpu.handle));
    if (gpu.primary.exchange(primary) != nullptr) driver_.cuDevicePrimaryCtxRelease(gpu.handle);
  }
  return Context::identify(driver_, primary);
}

Result<Context> Contexts::for_allocating_on(int device) {
  const int count = static_cast<int>(gpus_.size());
  if (device >= count) return fail(UCS_ERR_NO_DEVICE, "there is no NVIDIA GPU {}", device);
  if (const auto own = current_device(); own && (device < 0 || device == *own)) return current();
  for (int other = 0; device < 0 && other < count; ++other) {
    if (primary_is_active(other)) device = other;
  }
  if (device >= 0) return on(device);
  return fail(UCS_ERR_NO_DEVICE, "the process uses no NVIDIA GPU yet: select one before allocating on it");
}

std::optional<int> Contexts::current_device() const {
  CUdevice handle = 0;
  if (driver_.cuCtxGetDevice(&handle) != CUDA_SUCCESS) return std::nullopt;
  const auto gpu = std::ranges::find(gpus_, handle, &Gpu::handle);
  return gpu == gpus_.end() ? std::nullopt : std::optional<int>(gpu - gpus_.begin());
}

bool Contexts::primary_is_active(int device) const {
  unsigned flags = 0;
  int active = 0;
  return driver_.cuDevicePrimaryCtxGetState(gpus_[device].handle, &flags, &active) == CUDA_SUCCESS &&
         active != 0;
}

Result<Context> Contexts::current() const {
  CUcontext handle = nullptr;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuCtxGetCurrent, &handle));
  return Context::identify(driver_, handle);
}

}  // namespace skua::md::cuda
