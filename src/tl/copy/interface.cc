#include "tl/copy/interface.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>

#include "base/log.h"
#include "base/ucx/endpoint_operations.h"
#include "md/gpu/vendors.h"
#include "tl/copy/cost_asker.h"
#include "tl/copy/endpoint.h"

namespace skua::tl::copy {
namespace {

// From measurements on H100 and H200 GPUs. They serve for every GPU type, so that two unlike peers agree.
constexpr ucx::Costs kBlockingCosts{6e-6, 0, 0, 0, {0, 8e9}};
// With less latency than this, UCP would take small GPU messages through its own host fragments.
constexpr ucx::Costs kQueuedCosts{3e-6, 0, 0, 3.5e-6, {0, 28e9}};
constexpr double kWithinGpuBandwidth = 320e9;

// UCP calls a fragment local and the user's buffer remote. Host messages must not go through GPU fragments,
// which look quicker to it than cma or TCP.
constexpr double kThroughGpuFragmentBandwidth = 1e6;

// UCP ranks copy transports by latency and bandwidth alone. These lose to UCX's own on both.
constexpr double kModestLatency = 20e-6;
constexpr double kModestBandwidth = 4e9;

constexpr std::size_t kWorthItsOwnBatch = std::size_t{64} << 10;
constexpr std::size_t kRelayBytes = std::size_t{1} << 20;

std::uintptr_t number(const std::byte* address) { return reinterpret_cast<std::uintptr_t>(address); }

Result<> relay_through_host(const Interface::Transfer& transfer, const md::Allocation& destination,
                            const md::Allocation& source) {
  std::vector<std::byte> relay(std::min(transfer.length, kRelayBytes));
  for (std::size_t at = 0; at < transfer.length; at += relay.size()) {
    const std::size_t length = std::min(relay.size(), transfer.length - at);
    SKUA_TRY(source.runtime->copy(source, md::Direction::to_host, relay.data(), number(transfer.source) + at,
                                  length));
    SKUA_TRY(destination.runtime->copy(destination, md::Direction::to_device, relay.data(),
                                       number(transfer.destination) + at, length));
  }
  return {};
}

}  // namespace

Result<std::unique_ptr<ucx::Interface>> Interface::open(const ucx::InterfaceArguments& arguments,
                                                        bool outranks_stock, StockPeerWatch& watch) {
  FileDescriptor never_ready(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!never_ready) return system_failure("eventfd", errno);
  return std::unique_ptr<ucx::Interface>(
      std::make_unique<Interface>(arguments, outranks_stock, watch, std::move(never_ready)));
}

Interface::Interface(const ucx::InterfaceArguments& arguments, bool outranks_stock, StockPeerWatch& watch,
                     FileDescriptor never_ready)
    : ucx::Interface(arguments, ucx::endpoint_operations<Endpoint>()),
      census_(PeerCensus::of(arguments.worker)),
      id_(census_->id()),
      outranks_stock_(outranks_stock),
      watch_(watch),
      never_ready_(std::move(never_ready)) {
  census_->on_copy_interface();
  poll_lazily();
  // Progress starts with the first queued copy, so that a job on host memory pays nothing for it.
  ops.iface_progress_enable = [](uct_iface_h, unsigned) {};
}

void Interface::describe(uct_iface_attr_t& attributes) const {
  attributes.iface_addr_len = sizeof id_;
  attributes.cap.flags = UCT_IFACE_FLAG_CONNECT_TO_IFACE | UCT_IFACE_FLAG_PUT_SHORT |
                         UCT_IFACE_FLAG_GET_SHORT | UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_ZCOPY |
                         UCT_IFACE_FLAG_PENDING;
  attributes.cap.event_flags =
      UCT_IFACE_FLAG_EVENT_SEND_COMP | UCT_IFACE_FLAG_EVENT_RECV | UCT_IFACE_FLAG_EVENT_FD;
  const auto allow = [](auto& limits) {
    limits.max_short = UINT_MAX;
    limits.max_zcopy = SIZE_MAX;
    limits.opt_zcopy_align = limits.align_mtu = limits.max_iov = 1;
  };
  allow(attributes.cap.put);
  allow(attributes.cap.get);
  attributes.cap.am.opt_zcopy_align = attributes.cap.am.align_mtu = attributes.cap.am.max_iov = 1;
  attributes.latency.c = outranks_stock_ ? kBlockingCosts.send_overhead : kModestLatency;
  attributes.bandwidth.shared = outranks_stock_ ? kQueuedCosts.bandwidth.shared : kModestBandwidth;
}

void Interface::estimate(const ucx::CostQuestion& question, ucx::Costs& costs) const {
  using Kind = ucx::abi::Operation;
  const auto on_gpu = [](ucs_memory_type_t type) {
    return type != UCS_MEMORY_TYPE_HOST && type != UCS_MEMORY_TYPE_UNKNOWN;
  };
  const bool blocking = question.operation == Kind::put_short || question.operation == Kind::get_short;
  costs = blocking ? kBlockingCosts : kQueuedCosts;
  if (question.local_type == UCS_MEMORY_TYPE_HOST && question.remote_type == UCS_MEMORY_TYPE_HOST)
    costs = ucx::Costs::refusal();  // or a rank's puts and messages to itself would come here
  if (on_gpu(question.local_type) && question.local_type == question.remote_type) {
    costs.bandwidth.shared = kWithinGpuBandwidth;
  }
  if (on_gpu(question.local_type) && question.remote_type == UCS_MEMORY_TYPE_HOST)
    costs.bandwidth.shared = kThroughGpuFragmentBandwidth;
  if (on_gpu(question.remote_type)) watch().on_protocol_choice();
  if (stock_peer_may_hang(question.remote_type)) costs = ucx::Costs::refusal();
}

// A peer that does not know a memory type drops a rendezvous in which that memory is copied, and both sides
// wait for ever. At this price UCP sends eagerly instead, and receives through host fragments.
bool Interface::stock_peer_may_hang(ucs_memory_type_t type) const {
  if (!census_->has_stock_peer()) return false;
  const auto vendors = md::vendors();
  const auto owner = std::ranges::find_if(vendors, [&](const md::Vendor* vendor) {
    return type == vendor->device_type || type == vendor->managed_type;
  });
  if (owner == vendors.end() || !stock_may_lack(**owner) || !is_pricing_rendezvous_copy()) return false;
  if (log::first_time("a peer without skua")) {
    log::diag("a peer has not loaded skua, so {} messages that have no zero-copy lane are sent eagerly",
              (*owner)->name);
  }
  return true;
}

void Interface::write_address(uct_iface_addr_t* address) const { std::memcpy(address, &id_, sizeof id_); }

Result<> Interface::reaches(const ucx::PeerAddress& peer) const {
  const auto id = id_in(peer);
  if (id) census_->on_copy_entry(*id);
  if (id == id_) return {};
  watch().on_skua_peer();
  return fail(UCS_ERR_UNREACHABLE, "a copy transport reaches only its own worker");
}

Result<std::unique_ptr<ucx::Endpoint>> Interface::connect(const ucx::PeerAddress& /*peer*/) {
  return std::unique_ptr<ucx::Endpoint>(std::make_unique<Endpoint>(*this));
}

ucs_status_t Interface::copy_now(const Transfer& transfer) {
  if (transfer.length == 0) return UCS_OK;
  return copy_now(transfer, {md::classify(transfer.destination), md::classify(transfer.source)});
}

ucs_status_t Interface::copy_now(const Transfer& transfer, const Ends& ends) {
  const auto& [destination, source] = ends;
  Result<> copied;
  if (destination && source) {
    const md::Copy copy{nullptr, number(transfer.source), number(transfer.destination), transfer.length};
    if (const Operation* operation = queue(ends, copy, nullptr)) return drain(), operation->status;
    copied = relay_through_host(transfer, *destination, *source);
  } else if (destination) {
    copied = destination->runtime->copy(*destination, md::Direction::to_device, transfer.source,
                                        number(transfer.destination), transfer.length);
  } else if (source) {
    copied = source->runtime->copy(*source, md::Direction::to_host, transfer.destination,
                                   number(transfer.source), transfer.length);
  } else {
    std::memmove(transfer.destination, transfer.source, transfer.length);
  }
  return copied ? UCS_OK : log::report(copied.error());
}

// Host memory that is not pinned, and whatever else has no queue, is copied before the call returns.
ucs_status_t Interface::start_copy(const Transfer& transfer, uct_completion_t* completion) {
  if (transfer.length == 0) return UCS_OK;
  const Ends ends{md::classify(transfer.destination), md::classify(transfer.source)};
  const auto& gpu = ends.destination ? ends.destination : ends.source;
  std::byte* const device = ends.destination ? transfer.destination : transfer.source;
  std::byte* const other = ends.destination ? transfer.source : transfer.destination;
  std::byte* host = other;
  std::optional<std::uintptr_t> other_on_gpu;
  if (ends.destination && ends.source) {
    host = nullptr;
    other_on_gpu = number(other);
  } else if (gpu && transfer.registration != nullptr) {
    other_on_gpu = transfer.registration->gpu_address(*gpu, other, transfer.length);
  }
  const bool queued = other_on_gpu && queue(ends, {host, *other_on_gpu, number(device), transfer.length},
                                            completion) != nullptr;
  return queued ? UCS_INPROGRESS : copy_now(transfer, ends);
}

// Null where the driver has no queue between two GPUs.
Interface::Operation* Interface::queue(const Ends& ends, const md::Copy& copy, uct_completion_t* completion) {
  const auto& [destination, source] = ends;
  const bool starts_now = !copies_.busy() || copy.length >= kWorthItsOwnBatch;
  Operation& operation = operations_.take();
  operation.allocation = destination ? *destination : source.value_or(md::Allocation{});
  operation.user = &operation.allocation;
  operation.copy = copy;
  operation.completion = completion;
  if (!destination || !source) {
    copies_.add(operation, destination ? md::Direction::to_device : md::Direction::to_host, true);
  } else if (!copies_.add_within_gpus(operation, *destination, *source)) {
    operations_.give_back(operation);
    return nullptr;
  }
  if (started_ == 0) keep_progressing(true);
  operation.number = started_++;
  ++unfinished_;
  stay_alert();
  if (starts_now) copies_.submit(false);
  return &operation;
}

void Interface::drain() {
  while (copies_.busy()) {
    copies_.submit(false);
    for (Queue<md::CopyJob> jobs = copies_.collect(); !jobs.empty();) finished_.push(jobs.pop());
  }
}

unsigned Interface::progress() {
  if (unfinished_ == 0) return 0;
  stay_alert();
  for (Queue<md::CopyJob> jobs = copies_.collect(); !jobs.empty();) finished_.push(jobs.pop());
  copies_.submit(false);
  unsigned completed = 0;
  for (; !finished_.empty(); ++completed) {
    auto& operation = static_cast<Operation&>(finished_.pop());
    for (Flush& flush : flushes_) {
      if (operation.number >= flush.before) continue;
      --flush.left;
      if (operation.status != UCS_OK) flush.status = operation.status;
    }
    --unfinished_;
    operations_.give_back(operation);
    ucx::complete(operation.completion, operation.status);
    while (!flushes_.empty() && flushes_.front().left == 0) {
      const Flush flush = flushes_.front();
      flushes_.pop_front();
      ucx::complete(flush.completion, flush.status);
    }
  }
  return completed;
}

ucs_status_t Interface::flush_then(uct_completion_t* completion) {
  if (unfinished_ == 0) return UCS_OK;
  if (completion != nullptr) flushes_.push_back({completion, started_, unfinished_});
  return UCS_INPROGRESS;
}

// A failure belongs to the copies that it ended, whose completions will report it.
ucs_status_t Interface::fence() {
  drain();
  return UCS_OK;
}

}  // namespace skua::tl::copy
