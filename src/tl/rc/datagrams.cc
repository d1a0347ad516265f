#include "tl/rc/datagrams.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/log.h"

namespace skua::rc {
namespace {

using verbs::checked;

constexpr std::uint32_t kQueueKey = 0x736b7561;        // "skua"
constexpr std::size_t kRouteHeader = sizeof(ibv_grh);  // precedes each datagram that arrives
constexpr std::size_t kSlotSize = 304;
constexpr std::chrono::microseconds kNap(100);
constexpr int kMostNaps = 100;
static_assert(kRouteHeader + Handshake::kSize <= kSlotSize);

Error completion_failure(const ibv_wc& completion) {
  return fail(UCS_ERR_IO_ERROR, "{}", ibv_wc_status_str(completion.status));
}

}  // namespace

Result<> Datagrams::open(Device& device) {
  SKUA_TRY(slots_.open(device, (kReceiveSlots + kSendSlots) * kSlotSize, IBV_ACCESS_LOCAL_WRITE));
  SKUA_TRY(pinning(slots_.size(), arrivals_.open(device.context(), kReceiveSlots)));
  SKUA_TRY(pinning(
      slots_.size(),
      adopt(departures_, ibv_create_cq(device.context(), kSendSlots, nullptr, nullptr, 0), "ibv_create_cq")));
  ibv_qp_init_attr wanted{};
  wanted.qp_type = IBV_QPT_UD;
  wanted.send_cq = departures_.get();
  wanted.recv_cq = arrivals_.get();
  wanted.cap = {kSendSlots, kReceiveSlots, 1, 1, 0};
  wanted.sq_sig_all = 1;
  SKUA_TRY(pinning(slots_.size(), adopt(qp_, ibv_create_qp(device.pd(), &wanted), "ibv_create_qp")));
  return start();
}

// Also after an error, which a link that is down can cause. The queue pair keeps its number.
Result<> Datagrams::start() {
  ibv_qp_attr attributes{};
  attributes.port_num = port_.number();
  attributes.pkey_index = port_.partition_index();
  attributes.qkey = kQueueKey;
  const auto move_to = [&](ibv_qp_state state, int fields) {
    attributes.qp_state = state;
    return checked(ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | fields), "ibv_modify_qp");
  };
  if (std::exchange(broken_, false)) {
    SKUA_TRY(move_to(IBV_QPS_RESET, 0));
    for (ibv_cq* cq : {arrivals_.get(), departures_.get()}) {
      for (ibv_wc stale; ibv_poll_cq(cq, 1, &stale) > 0;) continue;
    }
    sending_ = {};
    reaped_ = sent_;
  }
  SKUA_TRY(move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
  for (std::size_t slot = 0; slot < kReceiveSlots; ++slot) SKUA_TRY(post_receive(slot));
  SKUA_TRY(arrivals_.rearm());
  SKUA_TRY(move_to(IBV_QPS_RTR, 0));
  return move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

ibv_sge Datagrams::slot_at(std::size_t slot, std::size_t length) const {
  return {slots_.address() + slot * kSlotSize, static_cast<std::uint32_t>(length), slots_.local_key()};
}

Result<> Datagrams::post_receive(std::size_t slot) {
  ibv_sge room = slot_at(slot, kSlotSize);
  ibv_recv_wr request{slot, nullptr, &room, 1};
  ibv_recv_wr* refused = nullptr;
  return checked(ibv_post_recv(qp_.get(), &request, &refused), "ibv_post_recv");
}

void Datagrams::note(const Result<>& outcome) {
  if (outcome || std::exchange(broken_, true)) return;
  log::diag("restarting the handshake queue of {}: {}", port_.device().name(), outcome.error().message);
}

void Datagrams::reap_sends() {
  for (ibv_wc completion; reaped_ != sent_ && ibv_poll_cq(departures_.get(), 1, &completion) > 0;) {
    sending_[reaped_++ % kSendSlots].reset();
    if (completion.status != IBV_WC_SUCCESS) note(completion_failure(completion));
  }
}

void Datagrams::send(const std::shared_ptr<ibv_ah>& to, std::uint32_t qp, const Handshake& handshake) {
  reap_sends();
  if (broken_ || is_full()) return;
  ibv_sge bytes = slot_at(kReceiveSlots + sent_ % kSendSlots, Handshake::kSize);
  std::ranges::copy(handshake.encode(), reinterpret_cast<std::byte*>(bytes.addr));
  ibv_send_wr request{};
  request.opcode = IBV_WR_SEND;
  request.sg_list = &bytes;
  request.num_sge = 1;
  request.wr.ud = {to.get(), qp, kQueueKey};
  ibv_send_wr* refused = nullptr;
  note(checked(ibv_post_send(qp_.get(), &request, &refused), "ibv_post_send"));
  sending_[sent_++ % kSendSlots] = to;
}

void Datagrams::finish_sending() {
  for (int naps = 0; reap_sends(), reaped_ != sent_ && !broken_ && naps < kMostNaps; ++naps) {
    std::this_thread::sleep_for(kNap);
  }
}

std::vector<Handshake> Datagrams::receive() {
  std::vector<Handshake> handshakes;
  reap_sends();
  note(arrivals_.rearm());
  // No more than were waiting: later ones raise an event, and a flood must not hold the thread.
  for (std::size_t taken = 0; taken < kReceiveSlots && !broken_; ++taken) {
    ibv_wc completion;
    const int count = ibv_poll_cq(arrivals_.get(), 1, &completion);
    if (count == 0) break;
    if (count < 0 || completion.status != IBV_WC_SUCCESS) {
      note(count < 0 ? verbs::failure("ibv_poll_cq", EIO) : completion_failure(completion));
      break;
    }
    const std::size_t length = std::clamp<std::size_t>(completion.byte_len, kRouteHeader, kSlotSize);
    const std::span slot(slots_.data() + completion.wr_id * kSlotSize, length);
    if (const auto handshake = Handshake::decode(slot.subspan(kRouteHeader))) {
      handshakes.push_back(*handshake);
    } else {
      log::diag("dropped a datagram: {}", handshake.error().message);
    }
    note(post_receive(completion.wr_id));
  }
  if (broken_) note(start());
  return handshakes;
}

}  // namespace skua::rc
