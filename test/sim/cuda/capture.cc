// Graph capture, as far as other threads' calls can break it. No graph is recorded.
#include <algorithm>
#include <string_view>

#include "sim/cuda/driver.h"

using namespace skua::sim;
using namespace skua::sim::cuda;

namespace {

struct Capture {
  CUstreamCaptureMode mode;
  bool broken = false;
};

auto& captures() { return immortal<std::map<CUstream, Capture>>(); }

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

constexpr std::string_view kUnsafe[] = {
    "cuMemAlloc",         "cuMemAllocManaged",   "cuMemFree",          "cuMemHostAlloc",      "cuMemFreeHost",
    "cuMemHostRegister",  "cuMemHostUnregister", "cuStreamQuery",      "cuStreamSynchronize", "cuEventQuery",
    "cuEventSynchronize", "cuModuleUnload",      "cuIpcOpenMemHandle", "cuIpcCloseMemHandle"};

}  // namespace

CUresult skua::sim::cuda::check_capture(std::string_view function) {
  if (captures().empty()) return CUDA_SUCCESS;
  function = function.substr(0, function.find('_'));
  const bool unsafe =
      thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && std::ranges::count(kUnsafe, function) != 0;
  CUresult result = CUDA_SUCCESS;
  for (auto& [stream, capture] : captures()) {
    if (function != "cuCtxSynchronize" && !(unsafe && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL))
      continue;
    capture.broken = true;
    result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return result;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER_RELEASE(driver);
  std::swap(thread_mode, *mode);
  return call.injected;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  ENTER(context);
  REQUIRE(hStream != nullptr && find_stream(hStream) == hStream, INVALID_HANDLE);
  REQUIRE(captures().emplace(hStream, Capture{mode}).second, ILLEGAL_STATE);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  ENTER(context);
  const auto capture = captures().extract(hStream);
  REQUIRE(capture, ILLEGAL_STATE);
  *phGraph = nullptr;
  return capture.mapped().broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  ENTER(context);
  const auto blocks = [](const auto& entry) { return (entry.first->flags & CU_STREAM_NON_BLOCKING) == 0; };
  const bool legacy = hStream == nullptr || hStream == CU_STREAM_LEGACY;
  REQUIRE(!legacy || std::ranges::none_of(captures(), blocks), STREAM_CAPTURE_IMPLICIT);
  *captureStatus =
      captures().contains(hStream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
