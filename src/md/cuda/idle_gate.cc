#include "md/cuda/idle_gate.h"

#include <chrono>

#include "base/background.h"

namespace skua::md::cuda {
namespace {

constexpr const char* kEmptyModule = ".version 6.0\n.target sm_50\n.address_size 64\n";

// A GPU that stays busy may never be idle. The call goes ahead once its queued work has proved short, or
// after so many waits, and then holds up the other threads for the kernels that are queued.
constexpr std::size_t kMostWaits = 8;
constexpr auto kNoWait = std::chrono::microseconds(100);
constexpr auto kShortWait = std::chrono::milliseconds(10);

}  // namespace

IdleGate::~IdleGate() {
  if (modules_.empty() || !context_.alive(driver_)) return;
  const ContextScope scope(driver_, context_.handle);
  for (CUmodule module : modules_) driver_.cuModuleUnload(module);
}

void IdleGate::prepare() {
  const std::lock_guard lock(mutex_);
  CUmodule module = nullptr;
  while (modules_.size() < kMostWaits && driver_.cuModuleLoadData(&module, kEmptyModule) == CUDA_SUCCESS)
    modules_.push_back(module);
}

void IdleGate::wait() {
  if (!background::is_current_thread()) return;
  for (std::size_t waits = 0; waits < kMostWaits; ++waits) {
    const auto start = std::chrono::steady_clock::now();
    if (!wait_for_queued_work() ||
        std::chrono::steady_clock::now() - start < (waits == 0 ? kNoWait : kShortWait))
      break;
  }
  prepare();
}

bool IdleGate::wait_for_queued_work() {
  if (const std::lock_guard lock(mutex_); !modules_.empty()) {
    CUmodule module = modules_.back();
    modules_.pop_back();
    return driver_.cuModuleUnload(module) == CUDA_SUCCESS;
  }
  // This fails, and does no harm, while a blocking stream is captured.
  CUstreamCaptureStatus capture{};
  return driver_.cuStreamIsCapturing(CU_STREAM_LEGACY, &capture) == CUDA_SUCCESS &&
         driver_.cuStreamSynchronize(CU_STREAM_LEGACY) == CUDA_SUCCESS;
}

}  // namespace skua::md::cuda
