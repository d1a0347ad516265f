#include "tl/rc/queues.h"

#include <algorithm>

#include "base/log.h"

namespace skua::rc {
namespace {

constexpr int kSendCompletions = 8191;  // devices round up to a power of two, less one
constexpr std::size_t kCompletionBytes = 64;
constexpr std::size_t kReceiveRequestBytes = 32;
constexpr int kRefillBatch = 32;
constexpr int kUsualGrowth = 32;
constexpr int kSharedForEachPeer = 16;

// Without a shared queue, a peer gets this share of the buffers that are left.
constexpr int kLeastOwn = 2;
constexpr int kMostOwn = 32;
constexpr int kShares = 512;

int most_buffers(const verbs::Options& options, const ibv_device_attr& limits) {
  const int wanted = static_cast<int>(options.max_receive_buffers != verbs::Options::kAuto
                                          ? options.max_receive_buffers
                                          : options.receive_buffers * kUsualGrowth);
  return std::min({wanted, limits.max_srq != 0 ? limits.max_srq_wr : wanted, limits.max_cqe / 2});
}

}  // namespace

Queues::Queues(const Rail& rail, const verbs::Options& options, ConnectionEvents& events)
    : rail_(rail),
      events_(events),
      most_buffers_(most_buffers(options, rail.device().limits())),
      first_buffers_(std::min<int>(options.receive_buffers, most_buffers_)),
      budget_(most_buffers_) {}

Result<> Queues::open() {
  Device& device = rail_.device();
  SKUA_TRY(source_.open(device, 1, IBV_ACCESS_REMOTE_READ));
  SKUA_TRY(sink_.open(device, 1, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
  const int entries = std::min(kSendCompletions + most_buffers_, device.limits().max_cqe);
  EventListener* listener = this;
  SKUA_TRY(pinning(entries * kCompletionBytes, completions_.open(device.context(), entries, listener)));
  room = entries - most_buffers_;
  scarce = room / 2;
  if (device.limits().max_srq == 0) return {};

  ibv_srq_init_attr wanted{listener, {static_cast<std::uint32_t>(most_buffers_), 1, 0}};
  SKUA_TRY(pinning(most_buffers_ * kReceiveRequestBytes,
                   adopt(shared_queue_, ibv_create_srq(device.pd(), &wanted), "ibv_create_srq")));
  shared_buffers_.serve(shared_queue(), std::min(kRefillBatch, first_buffers_ / 4));
  return shared_buffers_.grow(device, first_buffers_);
}

Result<int> Queues::take_from_budget() {
  // A small budget is shared among fewer.
  const int shares = std::clamp(most_buffers_ / kMostOwn, 1, kShares);
  const int count = std::clamp(budget_ / shares, kLeastOwn, kMostOwn);
  if (budget_.fetch_sub(count) >= count) return count;
  budget_ += count;
  return fail(UCS_ERR_EXCEEDS_LIMIT,
              "{} has no shared receive queue, and the peers have taken all {} receive buffers; raise "
              "UCX_SKUA_RC_MAX_RECEIVE_BUFFERS",
              rail_.device().name(), most_buffers_);
}

void Queues::follow_peers() {
  const int size = shared_buffers_.size();
  if (shared_queue_ == nullptr || size >= static_cast<int>(queue_pairs.size()) * kSharedForEachPeer) return;
  if (size == most_buffers_) return;
  const Result<> grown = shared_buffers_.grow(rail_.device(), std::min(first_buffers_, most_buffers_ - size));
  if (grown || !log::first_time("more receive buffers")) return;
  log::warn("{} stays at {} receive buffers, so many senders at once are slower: {}", rail_.port().name(),
            size, grown.error().message);
}

void Queues::on_event(const ibv_async_event& event) {
  events_.post(
      {.kind = ConnectionEvent::Kind::queues_lost, .error = rail_.device().describe(event), .queues = this});
}

}  // namespace skua::rc
