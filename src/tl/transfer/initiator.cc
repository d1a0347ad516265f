#include "tl/transfer/initiator.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/log.h"
#include "base/ucx/interface.h"

namespace skua::transfer {
namespace {

constexpr double kBytesPerCopyOverhead = 224 << 10;  // what a copy moves in the time that starting one takes
constexpr std::size_t kHostFragment = std::size_t{128} << 10;    // stays in the processor's cache
constexpr std::size_t kMappedFragment = std::size_t{256} << 20;  // other peers' copies get their turns
constexpr std::uint64_t kLongestReportedWait = 1'000'000'000;

const md::Allocation& user_of(const Transfer& transfer) { return transfer.access.allocation; }

// The wire can use the user's buffer, and so can a peer that stages.
bool goes_without_pool(const Transfer& transfer) {
  if (transfer.kind == Transfer::Kind::atomic) return true;
  const std::uint64_t right =
      transfer.kind == Transfer::Kind::put ? UCT_MD_MEM_ACCESS_REMOTE_GET : UCT_MD_MEM_ACCESS_REMOTE_PUT;
  return transfer.access.direct && (transfer.key.direct() || (transfer.access.rights & right) != 0);
}

Error refused_by_peer(const Transfer& transfer, const Error& error) {
  constexpr const char* kNames[] = {"a put", "a get", "an atomic"};
  return fail(error.status, "the peer refused {} of {} bytes: {}", kNames[static_cast<int>(transfer.kind)],
              transfer.length, error.message);
}

bool is_of(const Transfer& transfer, const Link& link, const Origin* origin) {
  return transfer.origin != nullptr && transfer.link == &link &&
         (origin == nullptr || transfer.origin == origin);
}

}  // namespace

ucs_status_t Initiator::start(const Transfer& wanted) {
  Link& link = *wanted.link;
  if (!link.has_room_for(1)) return UCS_ERR_NO_RESOURCE;
  // UCP ends the process if starting an atomic fails, so the target refuses a bad key of one.
  const Result<> good = wanted.kind == Transfer::Kind::atomic ? Result<>() : check_key(wanted);
  if (!good) return refuse(link, *wanted.origin, good.error());
  resources_.schedule(link);
  Transfer& transfer = admit(wanted);
  transfer.unstarted = true;
  link.state.outgoing.unstarted.push(transfer);
  return UCS_INPROGRESS;
}

ssize_t Initiator::put_packed(Transfer wanted, uct_pack_callback_t pack, void* argument) {
  Link& link = *wanted.link;
  if (const Result<> opened = resources_.open_host_pool(); !opened) {
    return refuse(link, *wanted.origin, opened.error());
  }
  const LinkState::Outgoing& outgoing = link.state.outgoing;
  if (!outgoing.unstarted.empty() || outgoing.requests >= kMaxRequests) return UCS_ERR_NO_RESOURCE;
  // The length is known only afterwards, and a block of the largest would waste most of itself.
  wanted.path = Path::staged;
  auto block = take_block(wanted, kMaxBuffered, false);
  if (!block) return UCS_ERR_NO_RESOURCE;
  wanted.length = pack(resources_.host().pool->at(block->offset), argument);
  const Result<> good = check_key(wanted);
  block->shrink(good ? wanted.length : 0);
  if (wanted.length == 0) return 0;
  if (!good) return refuse(link, *wanted.origin, good.error());

  Part& part = cut(admit(wanted), wanted.length, true);
  part.block = *block;
  resources_.enqueue(part);
  return static_cast<ssize_t>(wanted.length);
}

ucs_status_t Initiator::refuse(Link& link, Origin& origin, const Error& error) {
  resources_.notify_peer(link, error);
  if (origin.error == UCS_OK) origin.error = error.status;
  return log::report(error);
}

Result<> Initiator::check_key(const Transfer& transfer) const {
  constexpr std::uint64_t kRights[] = {UCT_MD_MEM_ACCESS_REMOTE_PUT, UCT_MD_MEM_ACCESS_REMOTE_GET,
                                       UCT_MD_MEM_ACCESS_REMOTE_ATOMIC};
  const LocalPeer* peer = transfer.link->local_peer();
  if (peer == nullptr) return {};
  const Result<> good =
      PeerMapper::check_key(*peer, transfer.key.token(), {transfer.remote, transfer.remote + transfer.length},
                            kRights[static_cast<int>(transfer.kind)]);
  if (good) return {};
  return refused_by_peer(transfer, good.error());
}

Transfer& Initiator::admit(const Transfer& wanted) {
  Transfer& transfer = transfers_.take();
  transfer = wanted;
  if (transfer.link->state.outgoing.transfers++ == 0) ++busy_links_;
  ++transfer.origin->transfers;
  if (transfer.kind != Transfer::Kind::get) ++transfer.origin->writes;
  meter_.admit(transfer.length);
  return transfer;
}

bool Initiator::start_next(Link& link) {
  Queue<Transfer>& unstarted = link.state.outgoing.unstarted;
  // A mapped copy takes nothing that other links wait for, so all of them go into one batch.
  for (bool started = false;; started = true) {
    if (unstarted.empty()) return started;
    Transfer& transfer = unstarted.front();
    if (!transfer.path && !plan(transfer)) return started;
    if (!transfer.path) continue;
    if (transfer.path != Path::ipc) return start_pooled(transfer) || started;
    if (!start_mapped(transfer)) return started;
  }
}

// False until the peer has answered. A transfer that is left without a path has failed.
bool Initiator::plan(Transfer& transfer) {
  const md::Allocation& user = user_of(transfer);
  if (resources_.is_local() && user.runtime != nullptr && transfer.key.route() != Route::host) {
    LocalPeer* peer = transfer.link->local_peer();
    if (peer == nullptr) return false;
    if (const Result<> good = check_key(transfer); !good) return fail(transfer, good.error(), false), true;
    const PathChooser::Choice choice = chooser_.choose(*peer, user, transfer.key.token(), transfer.length,
                                                       meter_.load_for(transfer.length), transfer.refused);
    transfer.path = choice.path;
    transfer.timing = choice.timing;
  } else if (!resources_.is_local() || transfer.kind == Transfer::Kind::atomic ||
             resources_.registry.settings().allows(Route::staged)) {
    // Across a network, the registries refuse the buffers that would have to be staged.
    transfer.path = Path::staged;
  }
  if (!transfer.path) {
    const std::string cause = std::exchange(last_refusal_, {});
    fail(transfer,
         skua::fail(UCS_ERR_UNSUPPORTED,
                    "a buffer cannot go zero-copy, and UCX_SKUA_ROUTES leaves out staged. {}",
                    cause.empty() ? "No allowed route joins these two kinds of memory." : cause),
         false);
    return true;
  }
  const Result<> opened = transfer.path == Path::relay ? relay_.open_for(user)
                          : transfer.path == Path::ipc || goes_without_pool(transfer)
                              ? Result<>()
                              : resources_.open_host_pool();
  if (opened) {
    transfer.fragment_size = fragment_size_for(transfer);
    return true;
  }
  if (transfer.path == Path::relay) {
    resources_.announce_downgrade(fmt::format(
        "staging instead of zero-copy within the host: {}. Fix: leave UCX_SKUA_RELAY_BYTES of each GPU free, "
        "and use a worker for each GPU",
        opened.error().message));
  }
  fail(transfer, opened.error(), true);
  transfer.path.reset();
  return true;
}

// A staged message that travels alone is cut so that its own copies overlap. In a stream, messages overlap
// each other, and large copies are the faster.
std::size_t Initiator::fragment_size_for(const Transfer& transfer) const {
  if (transfer.path == Path::ipc) return kMappedFragment;
  if (transfer.path == Path::relay) {
    return std::min(std::bit_floor(resources_.registry.settings().relay_bytes / 8), kMaxRelayFragment);
  }
  if (transfer.unpack != nullptr || transfer.kind == Transfer::Kind::atomic) return transfer.length;
  std::size_t size = kMaxFragment;
  if (transfer.access.route == Route::host && transfer.key.route() == Route::host) {
    size = kHostFragment;
  } else if (transfer.link->state.outgoing.transfers == 1) {
    // In n parts it takes its bytes' time, a part's time and n overheads, which is least at this n.
    const auto parts =
        std::max(1L, std::lround(std::sqrt(static_cast<double>(transfer.length) / kBytesPerCopyOverhead)));
    size = std::min(size, (transfer.length / parts / PoolAllocator::kUnit + 1) * PoolAllocator::kUnit);
  }
  return resources_.host().pool != nullptr ? std::min(size, resources_.largest_fragment()) : size;
}

bool Initiator::start_mapped(Transfer& transfer) {
  const std::uintptr_t remote = transfer.remote + transfer.started;
  const auto import = mapper_.locate(*transfer.link, user_of(transfer), transfer.key.token(), remote);
  // An older mapping is on its way out. That may take as long as a kernel, so any other path comes first.
  if (!import && import.error().status == UCS_ERR_BUSY &&
      !resources_.registry.settings().allows(Route::staged)) {
    return false;
  }
  if (!import) return fail(transfer, import.error(), true), true;
  if (*import == nullptr) return false;

  const std::size_t length =
      std::min({transfer.fragment_size, transfer.length - transfer.started, (*import)->range.end - remote});
  Part& part = cut(transfer, length, false);
  part.step = Part::Step::landing;
  const Result<> started =
      mapper_.start_copy(part, user_of(transfer), **import, transfer.key.token(), remote);
  if (started) return ++transfer.origin->copies, true;
  fail(transfer, started.error(), true);
  finish(part);
  return true;
}

bool Initiator::start_pooled(Transfer& transfer) {
  if (transfer.link->state.outgoing.requests >= kMaxRequests) return false;
  const std::size_t length = std::min(transfer.fragment_size, transfer.length - transfer.started);
  if (transfer.path == Path::staged && goes_without_pool(transfer)) {
    resources_.enqueue(cut(transfer, length, true));
    return true;
  }
  const auto block = take_block(transfer, length, transfer.unpack == nullptr);
  if (!block) return false;
  Part& part = cut(transfer, block->length, true);
  part.block = *block;
  if (part.sends && user_of(transfer).runtime != nullptr)
    return copy_with_pool(part, Part::Step::filling), true;
  if (part.sends) part.copy_on_host(*resources_.host().pool, block->offset);
  resources_.enqueue(part);
  return true;
}

std::optional<PoolBudget::Block> Initiator::take_block(const Transfer& transfer, std::size_t length,
                                                       bool divisible) {
  LinkState::Outgoing& outgoing = transfer.link->state.outgoing;
  if (transfer.path == Path::relay) {
    return relay_.budget().take(outgoing.relay_pool_bytes, busy_links_, length, divisible);
  }
  HostPool& pool = *resources_.host().pool;
  PoolBudget& budget = resources_.is_local() ? pool.for_local_initiators : pool.for_network_initiators;
  return budget.take(outgoing.host_pool_bytes, busy_links_, length, divisible);
}

Initiator::Part& Initiator::cut(Transfer& transfer, std::size_t length, bool is_request) {
  const std::size_t made = parts_.all().size();
  Part& part = parts_.take();
  if (parts_.all().size() != made) part.tag = made;
  part.role = this;
  part.link = transfer.link;
  part.sends = transfer.kind == Transfer::Kind::put;
  part.address = transfer.local + transfer.started;
  part.length = length;
  part.step = Part::Step::queued;
  part.transfer = &transfer;
  part.is_request = part.is_pipelined = is_request;
  if (is_request) ++transfer.link->state.outgoing.requests;
  ++transfer.fragments;
  transfer.started += length;
  if (transfer.started == transfer.length) dequeue(transfer);
  return part;
}

void Initiator::copy_with_pool(Part& part, Part::Step step) {
  Transfer& transfer = *part.transfer;
  part.step = step;
  if (transfer.path == Path::staged) {
    resources_.copy_with_host(part, user_of(transfer), *resources_.host().pool, part.block.offset);
    if (transfer.timing != nullptr) timer_.start_copy(StagingTimer::Clock::now());
  } else if (const Result<> started =
                 resources_.copy_within_gpus(part, user_of(transfer), relay_.address_of(part.block.offset));
             !started) {
    fail(transfer, started.error(), true);
    return finish(part);
  }
  ++transfer.origin->copies;
}

bool Initiator::post(Fragment& fragment) {
  auto& part = static_cast<Part&>(fragment);
  const Transfer& transfer = *part.transfer;
  const md::Access& access = transfer.access;
  const std::uint64_t remote = transfer.remote + (part.address - transfer.local);
  const bool pooled = part.block.budget != nullptr;
  const WirePool& host = resources_.host();

  if (transfer.key.direct() && transfer.kind != Transfer::Kind::atomic) {
    const WireAddress here =
        pooled ? host.for_wire(part.block.offset) : WireAddress{part.address, access.local_key};
    const WireAddress there{remote, static_cast<std::uint32_t>(transfer.key.token())};
    const bool posted = part.sends
                            ? part.link->write(here, there, part.length, transfer.key.needs_flush(), part)
                            : part.link->read(here, there, part.length, part);
    if (posted) part.step = Part::Step::moving;
    return posted;
  }

  constexpr Message::Kind kKinds[] = {Message::Kind::write, Message::Kind::read, Message::Kind::atomic};
  Message request{.kind = kKinds[static_cast<int>(transfer.kind)],
                  .tag = part.tag,
                  .length = static_cast<std::uint32_t>(part.length),
                  .token = transfer.key.name(),
                  .address = remote,
                  .atomic = transfer.atomic};
  if (transfer.path == Path::relay) {
    request.window.address = relay_.address_of(part.block.offset);
    request.window_token = relay_.token();
  } else {
    request.window = pooled ? host.for_peer(part.block.offset) : WireAddress{part.address, access.remote_key};
    request.window_needs_flush = !pooled && access.needs_flush;
  }
  if (!send_message(*part.link, request)) return false;
  part.step = Part::Step::asked;
  return true;
}

void Initiator::copied(Fragment& fragment) {
  auto& part = static_cast<Part&>(fragment);
  Transfer& transfer = *part.transfer;
  --transfer.origin->copies;
  if (transfer.timing != nullptr) timer_.end_copy(*transfer.timing, part.length, StagingTimer::Clock::now());
  if (part.status != UCS_OK) {
    fail(transfer, skua::fail(part.status, "the GPU failed to copy a transfer's bytes"), true);
  }
  if (part.step != Part::Step::filling || transfer.status != UCS_OK) return finish(part);
  part.step = Part::Step::queued;
  resources_.enqueue(part);
}

void Initiator::moved(Fragment& fragment) {
  auto& part = static_cast<Part&>(fragment);
  const Transfer* transfer = part.transfer;
  if (transfer != nullptr && transfer->status == UCS_OK && !part.sends && part.block.budget != nullptr) {
    if (user_of(*transfer).runtime != nullptr) return copy_with_pool(part, Part::Step::landing);
    HostPool& pool = *resources_.host().pool;
    if (transfer->unpack == nullptr) {
      part.copy_on_host(pool, part.block.offset);
    } else {
      transfer->unpack(transfer->unpack_argument, pool.at(part.block.offset), part.length);
    }
  }
  finish(part);
}

Result<> Initiator::take_reply(Link& link, const Message& reply) {
  auto& all = parts_.all();
  if (reply.tag >= all.size() || all[reply.tag].link != &link || all[reply.tag].step != Part::Step::asked) {
    return skua::fail(UCS_ERR_INVALID_PARAM, "a reply answers no request");
  }
  Part& part = all[reply.tag];
  Transfer* transfer = part.transfer;
  if (transfer != nullptr && reply.status != UCS_OK) {
    if (reply.status == UCS_ERR_UNREACHABLE && transfer->path == Path::relay) {
      mapper_.stop_relaying(*link.local_peer(), user_of(*transfer), transfer->key.token());
    }
    fail(*transfer, refused_by_peer(*transfer, error_in(reply)), !is_users_mistake(reply.status));
  } else if (transfer != nullptr && transfer->kind == Transfer::Kind::atomic && transfer->local != 0) {
    const auto narrow = static_cast<std::uint32_t>(reply.value);
    const void* value = transfer->length == sizeof narrow ? static_cast<const void*>(&narrow) : &reply.value;
    std::memcpy(reinterpret_cast<void*>(transfer->local), value, transfer->length);
  } else if (transfer != nullptr && transfer->path == Path::relay && reply.value != 0) {
    chooser_.take_peers_delay(*link.local_peer(), user_of(*transfer), transfer->key.token(),
                              std::chrono::nanoseconds(std::min(reply.value - 1, kLongestReportedWait)));
  }
  moved(part);
  return {};
}

void Initiator::finish(Part& part) {
  part.drop_resources();
  if (part.is_request) --part.link->state.outgoing.requests;
  part.link = nullptr;
  Transfer* transfer = std::exchange(part.transfer, nullptr);
  parts_.give_back(part);
  if (transfer != nullptr && --transfer->fragments == 0 && !transfer->unstarted) conclude(*transfer);
}

// Only the first failure of a try counts. The last resort has no further try.
void Initiator::fail(Transfer& transfer, const Error& error, bool may_retry) {
  if (transfer.status != UCS_OK) return;
  transfer.status = error.status;
  transfer.retries = may_retry && transfer.path != Path::staged;
  if (transfer.retries) {
    last_refusal_ = error.message;
  } else {
    refuse(*transfer.link, *transfer.origin, error);
    if (transfer.kind == Transfer::Kind::put && !is_users_mistake(error.status))
      transfer.origin->lost_put = error.status;
  }
  const bool was_unstarted = transfer.unstarted;
  dequeue(transfer);
  if (was_unstarted && transfer.fragments == 0) conclude(transfer);
}

void Initiator::dequeue(Transfer& transfer) {
  if (!std::exchange(transfer.unstarted, false)) return;
  Queue<Transfer>& unstarted = transfer.link->state.outgoing.unstarted;
  if (&unstarted.front() == &transfer) {
    unstarted.pop();
  } else {
    unstarted.remove_if([&](const Transfer& other) { return &other == &transfer; });
  }
}

void Initiator::conclude(Transfer& transfer) {
  if (std::exchange(transfer.retries, false)) {
    transfer.refused.set(std::exchange(transfer.path, {}).value_or(Path::staged));
    transfer.status = UCS_OK;
    transfer.started = 0;
    transfer.unstarted = true;
    transfer.link->state.outgoing.unstarted.push_front(transfer);
    return resources_.schedule(*transfer.link);
  }
  if (transfer.status == UCS_OK && transfer.path == Path::staged) {
    resources_.counters.add_transfer(transfer.access.route, transfer.key.route(), transfer.length);
  } else if (transfer.status == UCS_OK) {
    resources_.counters.add(transfer.path == Path::ipc ? Counter::ipc_bytes : Counter::relay_bytes,
                            transfer.length);
  }
  finished_.push(transfer);
}

void Initiator::stop(Link& link, const Origin* origin, ucs_status_t status) {
  if (origin != nullptr ? origin->transfers == 0 : !link.has_transfers()) return;
  const auto halt = [&](Transfer& transfer) {
    if (std::exchange(transfer.retries, false) || transfer.status == UCS_OK) transfer.status = status;
  };
  link.state.outgoing.unstarted.remove_if([&](Transfer& transfer) {
    if (!is_of(transfer, link, origin)) return false;
    halt(transfer);
    transfer.unstarted = false;
    if (transfer.fragments == 0) conclude(transfer);
    return true;
  });
  for (Transfer& transfer : transfers_.all()) {
    if (is_of(transfer, link, origin) && transfer.fragments != 0) halt(transfer);
  }
  const auto is_stopped = [&](const md::CopyJob& job) {
    const auto& fragment = static_cast<const Fragment&>(job);
    return fragment.role == this && is_of(*static_cast<const Part&>(fragment).transfer, link, origin);
  };
  resources_.copies.cancel(is_stopped);
  link.state.outbox.remove_if([&](Fragment& fragment) {
    return is_stopped(fragment) && (finish(static_cast<Part&>(fragment)), true);
  });
}

// Pool blocks that the peer may still write to are not reused until it replies.
void Initiator::complete(Link& link, const Origin* origin) {
  if (origin != nullptr ? origin->transfers == 0 : !link.has_transfers()) return;
  for (Part& part : parts_.all()) {
    if (part.transfer == nullptr || !is_of(*part.transfer, link, origin)) continue;
    Transfer& transfer = *std::exchange(part.transfer, nullptr);
    if (--transfer.fragments == 0) conclude(transfer);
  }
  Queue<Transfer> own;
  finished_.remove_if(
      [&](Transfer& transfer) { return is_of(transfer, link, origin) && (own.push(transfer), true); });
  run_completions(own);
}

void Initiator::forget(Link& link) {
  for (auto part = parts_.all().begin(); link.has_fragments(); ++part) {
    if (part->link == &link) finish(*part);
  }
}

unsigned Initiator::run_completions(Queue<Transfer>& finished) {
  unsigned count = 0;
  for (; !finished.empty(); ++count) {
    Transfer& transfer = finished.pop();
    if (--transfer.link->state.outgoing.transfers == 0) --busy_links_;
    ++transfer.origin->completed;
    if (transfer.kind != Transfer::Kind::get) --transfer.origin->writes;
    --std::exchange(transfer.origin, nullptr)->transfers;
    meter_.complete(transfer.length);
    transfers_.give_back(transfer);
    ucx::complete(transfer.completion, transfer.status);
  }
  return count;
}

}  // namespace skua::transfer
