#include "tl/rc/queues.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"

namespace skua::rc {
namespace {

constexpr int kCompletions = 8191;  // beside those of receives; devices round up to a power of two, less one
constexpr unsigned kRefillBatch = 32;
constexpr std::size_t kBuffersInChunk = 32;
constexpr std::size_t kMaxChunks = 64;
constexpr std::size_t kQueuePairBytes = std::size_t{64} << 10;
constexpr std::uint32_t kInlineSizes[] = {kMaxShort, 96, 48, 0};  // no call tells a device's limit

constexpr std::uint8_t kRetries = 6;         // Soft-RoCE takes 7 for "without end"
constexpr std::uint8_t kEndlessRetries = 7;  // while the peer has no receive buffer: slow is not dead
constexpr std::uint8_t kNoBufferPause = 13;  // 0.96 ms
constexpr double kTimeoutUnit = 4.096e-6;

std::uint8_t timeout_exponent(double seconds) {
  return static_cast<std::uint8_t>(std::log2(seconds / (kRetries + 1) / kTimeoutUnit));
}

Result<> modify(ibv_qp* qp, ibv_qp_attr& attributes, ibv_qp_state state, int fields) {
  attributes.qp_state = state;
  return checked(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | fields), "ibv_modify_qp");
}

}  // namespace

Result<std::unique_ptr<Queues>> Queues::open(const Port& port) {
  auto queues = std::make_unique<Queues>(port);
  SKUA_TRY(queues->start());
  return queues;
}

Queues::Queues(const Port& port) : port_(port) {
  short_message.piece.addr = reinterpret_cast<std::uintptr_t>(&short_message.header);
  short_message.request.opcode = IBV_WR_SEND_WITH_IMM;
  short_message.request.send_flags = IBV_SEND_INLINE;
  short_message.request.sg_list = &short_message.piece;
  short_message.request.num_sge = 1;
}

Result<> Queues::pin(PinnedMemory& memory, std::size_t size, unsigned access) const {
  auto made = PinnedMemory::make(port_.device().pd(), size, access);
  SKUA_TRY(made);
  memory = std::move(*made);
  return {};
}

Result<> Queues::start() {
  const Device& device = port_.device();
  const int count = std::min({static_cast<int>(port_.options().receive_buffers), device.limits().max_srq_wr,
                              device.limits().max_cqe / 2});
  SKUA_TRY(pin(receive_memory_, count * kSegment, IBV_ACCESS_LOCAL_WRITE));
  SKUA_TRY(pin(source_, 1, IBV_ACCESS_REMOTE_READ));
  SKUA_TRY(pin(sink_, 1, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));

  const int entries = std::min(std::max(kCompletions, 2 * count), device.limits().max_cqe);
  SKUA_TRY(completions_.open(device.context(), entries));
  room = entries - count;
  scarce = room / 2;

  ibv_srq_init_attr wanted{nullptr, {static_cast<std::uint32_t>(count), 1, 0}};
  SKUA_TRY(adopt(receives_, ibv_create_srq(device.pd(), &wanted), "ibv_create_srq", kQueuePairBytes));
  receive_buffers_.resize(count);
  std::uintptr_t address = receive_memory_.address();
  for (ReceiveBuffer& buffer : receive_buffers_) {
    buffer.room = {std::exchange(address, address + kSegment), kSegment, receive_memory_.local_key()};
    buffer.request = {reinterpret_cast<std::uintptr_t>(&buffer), nullptr, &buffer.room, 1};
    recycle(buffer);
  }
  refill_batch_ = std::min<unsigned>(kRefillBatch, count / 4);
  return refill();
}

Result<> Queues::refill() {
  ibv_recv_wr* refused = nullptr;
  const int outcome = ibv_post_srq_recv(receives_.get(), spent_, &refused);
  spent_ = outcome == 0 ? nullptr : refused;
  if (outcome == 0) spent_count_ = 0;
  return checked(outcome, "ibv_post_srq_recv");
}

Result<SendBuffer*> Queues::grow() {
  if (send_memory_.size() == kMaxChunks) return nullptr;
  PinnedMemory chunk;
  if (const Result<> pinned = pin(chunk, kBuffersInChunk * kSegment, IBV_ACCESS_LOCAL_WRITE); !pinned) {
    return send_memory_.empty() ? Result<SendBuffer*>(pinned.error()) : nullptr;
  }
  const PinnedMemory& memory = send_memory_.emplace_back(std::move(chunk));
  for (std::size_t i = 0; i < kBuffersInChunk; ++i) {
    give_back(
        send_buffers_.emplace_back(SendBuffer{nullptr, memory.data() + i * kSegment, memory.local_key()}));
  }
  return take_buffer();
}

Result<QueuePair> Queues::make_pair() const {
  const Device& device = port_.device();
  QueuePair pair;
  ibv_qp* made = nullptr;
  // Not every provider sets errno when it refuses a size.
  for (const std::uint32_t max_inline : kInlineSizes) {
    // Never with sq_sig_all: mlx5 would then copy short reads into GPU memory with the processor.
    ibv_qp_init_attr wanted{};
    wanted.qp_type = IBV_QPT_RC;
    wanted.send_cq = wanted.recv_cq = completions_.get();
    wanted.srq = receives_.get();
    wanted.cap = {kSendDepth, 0, kMaxPieces, 0, max_inline};
    pair.max_inline = max_inline;
    made = ibv_create_qp(device.pd(), &wanted);
    if (made != nullptr) break;
  }
  SKUA_TRY(adopt(pair.qp, made, "ibv_create_qp", kQueuePairBytes));

  ibv_qp_attr attributes{};
  attributes.port_num = port_.number();
  attributes.pkey_index = port_.partition_index();
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                               (device.has_atomics() ? IBV_ACCESS_REMOTE_ATOMIC : 0);
  SKUA_TRY(modify(made, attributes, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));

  const int read_depth = std::min({static_cast<int>(port_.options().read_depth),
                                   device.limits().max_qp_rd_atom, device.limits().max_qp_init_rd_atom});
  pair.terms = {.qp = made->qp_num,
                .first_packet = static_cast<std::uint32_t>(random_bits() & 0xffffff),
                .mtu = static_cast<std::uint8_t>(port_.mtu()),
                .read_depth = static_cast<std::uint8_t>(read_depth),
                .credits = static_cast<std::uint16_t>(receive_buffers_.size() / 4),
                .relaxed_ordering = device.relaxed_ordering(),
                .source_address = source_.address(),
                .source_key = source_.remote_key(),
                .sink_address = sink_.address(),
                .sink_key = sink_.remote_key()};
  return pair;
}

Result<> Queues::connect(ibv_qp* qp, Terms& own, const Terms& peer, const ibv_ah_attr& path) const {
  own.mtu = std::min(own.mtu, peer.mtu);
  own.read_depth = std::min(own.read_depth, peer.read_depth);

  ibv_qp_attr attributes{};
  attributes.ah_attr = path;
  attributes.path_mtu = static_cast<ibv_mtu>(own.mtu);
  attributes.dest_qp_num = peer.qp;
  attributes.rq_psn = peer.first_packet;
  attributes.max_dest_rd_atomic = own.read_depth;
  attributes.min_rnr_timer = kNoBufferPause;
  SKUA_TRY(modify(qp, attributes, IBV_QPS_RTR,
                  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                      IBV_QP_MIN_RNR_TIMER));

  attributes.sq_psn = own.first_packet;
  attributes.timeout = timeout_exponent(port_.options().timeout);
  attributes.retry_cnt = kRetries;
  attributes.rnr_retry = kEndlessRetries;
  // The peer need not know if we read less deeply than it allows.
  for (attributes.max_rd_atomic = own.read_depth;; attributes.max_rd_atomic /= 2) {
    Result<> ready = modify(
        qp, attributes, IBV_QPS_RTS,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    if (ready || ready.error().system_error != EINVAL || attributes.max_rd_atomic == 1) return ready;
  }
}

}  // namespace skua::rc
