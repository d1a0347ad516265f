#include "base/verbs/queue_pair.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/random.h"

namespace skua::verbs {
namespace {

constexpr std::uint32_t kInlineSizes[] = {UINT32_MAX, 96, 48, 0};  // no call tells a device's limit
constexpr std::uint8_t kRetries = 6;                               // Soft-RoCE takes 7 for "without end"
constexpr std::uint8_t kEndlessRetries = 7;  // while the peer has no receive buffer: slow is not dead
constexpr std::uint8_t kNoBufferPause = 13;  // 0.96 ms
constexpr double kTimeoutUnit = 4.096e-6;
constexpr int kUsualReadDepth = 4;  // the device's maximum is very slow on some AMD platforms
constexpr int kFewSlots = 4096;

// Responder slots belong to the whole device, over all processes. bnxt_re reports 0 for "no limit".
int read_depth_of(const Port& port) {
  const ibv_device_attr& limits = port.device().limits();
  const unsigned set = port.options().read_depth;
  const bool few = limits.max_res_rd_atom > 0 && limits.max_res_rd_atom < kFewSlots;
  return std::min(set != Options::kAuto ? static_cast<int>(set)
                  : few                 ? 1
                                        : kUsualReadDepth,
                  limits.max_qp_rd_atom);
}

}  // namespace

Result<> QueuePair::open(const Port& port, ibv_qp_init_attr wanted) {
  port_ = &port;
  const Device& device = port.device();
  wanted.qp_type = IBV_QPT_RC;
  // With it, mlx5 would copy short reads into GPU memory with the processor.
  wanted.sq_sig_all = 0;
  ibv_qp* made = nullptr;
  // Not every provider sets errno when it refuses a size.
  for (const std::uint32_t size : kInlineSizes) {
    ibv_qp_init_attr attempt = wanted;
    attempt.cap.max_inline_data = max_inline_ = std::min(size, wanted.cap.max_inline_data);
    if (made = ibv_create_qp(device.pd(), &attempt); made != nullptr || max_inline_ == 0) break;
  }
  if (const Result<> adopted = adopt(qp_, made, "ibv_create_qp"); !adopted)
    return explain_refusal(adopted.error());

  address_ = {.number = made->qp_num,
              .first_packet = static_cast<std::uint32_t>(random_bits() & 0xffffff),
              .mtu = static_cast<std::uint8_t>(port.mtu()),
              .read_depth = static_cast<std::uint8_t>(read_depth_of(port))};
  ibv_qp_attr attributes{};
  attributes.port_num = port.number();
  attributes.pkey_index = port.partition_index();
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  return modify(attributes, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

// Drivers do not agree on the errno of a full pool.
Error QueuePair::explain_refusal(Error error) const {
  if (error.system_error != ENOMEM && error.system_error != EINVAL && error.system_error != ENOSPC)
    return error;
  error.message += fmt::format(
      ": {} has at most {} queue pairs (max_qp) for all processes of this node. Take fewer for each peer "
      "with "
      "UCX_SKUA_RC_NUM_PATHS=1 or UCX_MAX_RNDV_RAILS=1, or give each rank its own NIC with UCX_NET_DEVICES",
      port_->device().name(), port_->device().limits().max_qp);
  return error;
}

Result<> QueuePair::modify(ibv_qp_attr& attributes, ibv_qp_state state, int fields) {
  attributes.qp_state = state;
  return checked(ibv_modify_qp(get(), &attributes, IBV_QP_STATE | fields), "ibv_modify_qp");
}

Result<> QueuePair::connect(const QueuePairAddress& peer, const ibv_ah_attr& path) {
  address_.mtu = std::min(address_.mtu, peer.mtu);
  ibv_qp_attr attributes{};
  attributes.ah_attr = path;
  attributes.path_mtu = static_cast<ibv_mtu>(address_.mtu);
  attributes.dest_qp_num = peer.number;
  attributes.rq_psn = peer.first_packet;
  attributes.min_rnr_timer = kNoBufferPause;
  for (attributes.max_dest_rd_atomic = address_.read_depth;; attributes.max_dest_rd_atomic /= 2) {
    const Result<> ready = modify(attributes, IBV_QPS_RTR,
                                  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (ready) break;
    const int error = ready.error().system_error;
    if ((error != EINVAL && error != ENOMEM) || attributes.max_dest_rd_atomic == 0) return ready.error();
  }
  const Device& device = port_->device();
  if (std::exchange(address_.read_depth, attributes.max_dest_rd_atomic) != 0 && address_.read_depth == 0 &&
      log::first_time("responder slots of " + device.name())) {
    log::warn(
        "{} has used up its {} responder slots (max_res_rd_atom), so it answers further peers' reads with "
        "writes, which is slower. Fix: set UCX_SKUA_RC_READ_DEPTH=1, or use fewer ranks for each NIC.",
        device.name(), device.limits().max_res_rd_atom);
  }
  return {};
}

Result<> QueuePair::start_sending(unsigned peer_depth) {
  ibv_qp_attr attributes{};
  attributes.sq_psn = address_.first_packet;
  attributes.timeout =
      static_cast<std::uint8_t>(std::log2(port_->options().timeout / (kRetries + 1) / kTimeoutUnit));
  attributes.retry_cnt = kRetries;
  attributes.rnr_retry = kEndlessRetries;
  // The peer need not know if we read less deeply than it allows.
  attributes.max_rd_atomic = std::min<unsigned>(peer_depth, port_->device().limits().max_qp_init_rd_atom);
  for (;; attributes.max_rd_atomic /= 2) {
    Result<> ready = modify(
        attributes, IBV_QPS_RTS,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    if (ready || ready.error().system_error != EINVAL || attributes.max_rd_atomic <= 1) return ready;
  }
}

Result<> QueuePair::stop() {
  ibv_qp_attr attributes{};
  return modify(attributes, IBV_QPS_ERR, 0);
}

}  // namespace skua::verbs
