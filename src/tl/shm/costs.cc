#include "tl/shm/costs.h"

namespace skua::shm {
namespace {

using ucx::abi::Operation;
using wire::is_gpu;

// UCP divides the second part of a bandwidth by the ranks on the node, and leaves out each lane that has less
// than a quarter of the best one's. cuda_ipc claims 250 to 840 GB/s, all of it divided.
//
// clang-format off
//                                  sending  completion  receiving  latency  bandwidth
constexpr ucx::Costs kMessage      {  15e-9,          0,     15e-9,   90e-9, {12e9,    0}};
constexpr ucx::Costs kBuffered     { 150e-9,          0,         0,  180e-9, { 9e9,    0}};
// It saves no copy, so it pays only for long messages. With less bandwidth UCP would go by way of a GPU.
constexpr ucx::Costs kHostZcopy    { 1.5e-6,          0,         0,  180e-9, {28e9,    0}};
constexpr ucx::Costs kStaged       { 150e-9,          0,         0,  180e-9, {28e9,    0}};
// The same where cuda_ipc may serve the pair, which then must not be striped with it.
constexpr ucx::Costs kStagedAlike  { 150e-9,          0,         0,  180e-9, { 4e9, 24e9}};
// The routes ipc and relay. The latency keeps a blocking send eager up to about stock's limit, 3.9 KB at two
// ranks a node: programs that send before they receive rely on it. The bandwidth leaves cuda_ipc out.
constexpr ucx::Costs kGpuToGpu     { 300e-9,          0,         0, 5.95e-6, {4e12,    0}};
// clang-format on

// For memory that is known to be relayed: a blocking send then stays eager while it fits one segment.
constexpr double kRelayLatency = 1.2e-6;

// For each side that stages. As the copy transport's, or UCP would go by way of that.
constexpr double kStagingLatency = 6e-6;

// Among the lanes for GPU memory, a wire that only stages must stay beside cuda_ipc at any number of ranks:
// it serves the memory that cuda_ipc does not.
constexpr uct_ppn_bandwidth_t kBesideStockIpc{0, 250e9};

bool shares_gpu_memory(const Settings& settings) {
  return settings.allows(Route::ipc) || settings.allows(Route::relay);
}

bool is_cuda(ucs_memory_type_t type) {
  return type == UCS_MEMORY_TYPE_CUDA || type == UCS_MEMORY_TYPE_CUDA_MANAGED;
}

}  // namespace

void advertise_costs(const wire::Offer& offer, const Settings& settings, uct_iface_attr_t& attributes) {
  attributes.latency = {kMessage.latency, 0};
  attributes.overhead = kMessage.send_overhead;
  attributes.bandwidth = kStaged.bandwidth;
  if (offer.role() == wire::Role::gpu) {
    attributes.bandwidth = shares_gpu_memory(settings) ? kGpuToGpu.bandwidth : kBesideStockIpc;
  }
  offer.narrow(attributes);
}

ucx::Costs costs_of(const wire::Offer& offer, const Settings& settings, const ucx::CostQuestion& question) {
  const Operation operation = question.operation;
  if (!offer.serves(question)) return ucx::Costs::refusal();
  if (operation <= Operation::am_zcopy) return kMessage;

  const int gpus = int{is_gpu(question.local_type)} + int{is_gpu(question.remote_type)};
  const bool alike = gpus == 2 && is_cuda(question.local_type) == is_cuda(question.remote_type);
  ucx::Costs costs = kBuffered;
  if (operation == Operation::put_zcopy || operation == Operation::get_zcopy ||
      operation == Operation::last) {
    if (alike && shares_gpu_memory(settings)) {
      costs = kGpuToGpu;
      if (question.local_type == UCS_MEMORY_TYPE_CUDA_MANAGED) costs.latency += kRelayLatency;
      return costs;
    }
    costs = alike ? kStagedAlike : gpus != 0 ? kStaged : kHostZcopy;
  }
  costs.latency += gpus * kStagingLatency;
  return costs;
}

}  // namespace skua::shm
