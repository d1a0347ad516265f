#include "tl/rc/queue_pair.h"

#include <algorithm>

namespace skua::rc {
namespace {

constexpr std::size_t kQueuePairBytes = std::size_t{64} << 10;
constexpr int kUncreditedMessages = 2;  // grants and the like, which may wait beside the others
constexpr int kTicksToDrain = 2;        // after which a device that says nothing is taken to be done

}  // namespace

std::string RailPath::describe() const {
  verbs::PortAddress address = rail->port().address();
  const std::string own = address.describe(path.source);
  address.lid = path.lid;
  return fmt::format("{}, {}, to {}", rail->port().name(), own, address.describe(path.destination));
}

Result<> QueuePair::open() {
  if (queues.shared_queue() == nullptr) {
    const auto count = queues.take_from_budget();
    SKUA_TRY(count);
    budgeted_ = *count;
  }
  ibv_qp_init_attr wanted{};
  wanted.qp_context = static_cast<EventListener*>(this);
  wanted.send_cq = wanted.recv_cq = queues.cq();
  wanted.srq = queues.shared_queue();
  wanted.cap = {kSendDepth + 1, static_cast<std::uint32_t>(budgeted_), kMaxPieces, budgeted_ != 0 ? 1U : 0U,
                kMaxShort};
  SKUA_TRY(pinning(kQueuePairBytes, qp_.open(way.rail->port(), wanted)));

  buffers = &queues.shared_buffers();
  credits_ = queues.shared_credits();
  if (budgeted_ != 0) {
    const int batch = std::max(1, budgeted_ / 4);
    own_buffers_ = std::make_unique<ReceiveBuffers>();
    buffers = own_buffers_.get();
    buffers->serve(get(), batch);
    SKUA_TRY(buffers->grow(way.rail->device(), budgeted_));
    credits_ = std::max(2, budgeted_ - batch - kUncreditedMessages);
  }
  until_grant_ = credits_ / 2;
  return {};
}

ConnectionParams QueuePair::params() const {
  const verbs::QueuePairAddress& own = qp_.address();
  return {.qp = own.number,
          .first_packet = own.first_packet,
          .mtu = own.mtu,
          .read_depth = own.read_depth,
          .credits = static_cast<std::uint16_t>(credits_),
          .relaxed_ordering = way.rail->device().relaxed_ordering(),
          .counts_puts = counts_puts,
          .source = queues.source(),
          .sink = queues.sink()};
}

Result<> QueuePair::connect(const ConnectionParams& params, unsigned flow) {
  const auto vector = way.rail->port().address_vector(way.path, flow);
  SKUA_TRY(vector);
  peer = params;
  credits = peer.credits;
  return qp_.connect({peer.qp, peer.first_packet, peer.mtu, peer.read_depth}, *vector);
}

Result<> QueuePair::start_sending(unsigned peer_read_depth) {
  peer.read_depth = peer_read_depth;
  SKUA_TRY(qp_.start_sending(peer_read_depth));
  sending_ = true;
  return {};
}

// Completions keep their order, so the marker's is the last of the send queue.
void QueuePair::stop() {
  if (std::exchange(stopped_, true)) return;
  if (!qp_.stop()) ticks_stopped = kTicksToDrain - 1;
  if (room == kSendDepth) return;
  ibv_send_wr marker{};
  marker.wr_id = kStopMarker;
  marker.opcode = IBV_WR_RDMA_WRITE;
  marker.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  awaits_marker = true;
  if (ibv_post_send(get(), &marker, &refused) == 0) reserve(1);
}

bool QueuePair::has_drained() const {
  if (ticks_stopped >= kTicksToDrain) return true;
  return stopped_ && !awaits_marker &&
         (own_buffers_ != nullptr ? own_buffers_->are_all_back() : saw_last_receive);
}

Report QueuePair::report() const {
  Report report{id, granted_ + (credits_ / 2 - until_grant_), {}};
  ibv_qp_attr attributes{};
  ibv_qp_init_attr unused{};
  // Some drivers only repeat the number that they were given.
  if (ibv_query_qp(get(), &attributes, IBV_QP_RQ_PSN, &unused) == 0 && attributes.rq_psn != peer.first_packet)
    report.packets = (attributes.rq_psn - peer.first_packet) & kPacketMask;
  return report;
}

std::uint32_t QueuePair::packets_for(std::size_t bytes) const {
  return bytes == 0 ? 1 : ((bytes - 1) >> (7 + qp_.address().mtu)) + 1;
}

void QueuePair::on_event(const ibv_async_event& event) {
  using enum ConnectionEvent::Kind;
  const auto kind = event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED ? last_receive : reset;
  queues.events().post({.kind = kind,
                        .connection = connection_id_,
                        .queue_pair = id,
                        .error = way.rail->device().describe(event)});
}

}  // namespace skua::rc
