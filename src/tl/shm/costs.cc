#include "tl/shm/costs.h"

namespace skua::shm {
namespace {

using ucx::abi::Operation;

constexpr double kRingLatency = 90e-9;
constexpr double kRingOverhead = 15e-9;
constexpr double kRingBandwidth = 12e9;
constexpr double kRequestOverhead = 150e-9;
constexpr double kHostZcopyOverhead = 1.5e-6;  // it saves no copy, so it pays only for long messages
constexpr double kHostBandwidth = 9e9;
constexpr double kGpuCopyLatency = 6e-6;  // as the copy transport's, or UCP would go by way of that
constexpr double kGpuBandwidth = 28e9;

// Worse than TCP's, so that every stock transport is preferred for messages.
constexpr double kUnchosenLatency = 200e-6;

bool is_gpu(ucs_memory_type_t type) {
  return type != UCS_MEMORY_TYPE_HOST && type != UCS_MEMORY_TYPE_UNKNOWN;
}

}  // namespace

void advertise_costs(bool chosen, uct_iface_attr_t& attributes) {
  attributes.latency = {chosen ? kRingLatency : kUnchosenLatency, 0};
  attributes.overhead = kRingOverhead;
  attributes.bandwidth = {kGpuBandwidth, 0};
}

ucx::Costs costs_of(const ucx::CostQuestion& question) {
  const Operation operation = question.operation;
  if (operation <= Operation::am_zcopy)
    return {kRingOverhead, 0, kRingOverhead, kRingLatency, {kRingBandwidth, 0}};

  const int gpus = int{is_gpu(question.local_type)} + int{is_gpu(question.remote_type)};
  const bool zcopy =
      operation == Operation::put_zcopy || operation == Operation::get_zcopy || operation == Operation::last;
  const double latency = 2 * kRingLatency + gpus * kGpuCopyLatency;
  if (!zcopy) return {kRequestOverhead, 0, 0, latency, {kHostBandwidth, 0}};
  // Host memory gets the GPU's bandwidth too, or UCP would send it by way of a GPU buffer.
  return {gpus != 0 ? kRequestOverhead : kHostZcopyOverhead, 0, 0, latency, {kGpuBandwidth, 0}};
}

}  // namespace skua::shm
