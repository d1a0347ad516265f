#include "tl/transfer/initiator.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/log.h"
#include "base/ucx/interface.h"

namespace skua::transfer {
namespace {

using Step = Fragment::Step;

constexpr std::size_t kMaxTransfers = 1024;          // of one link
constexpr double kBytesPerCopyOverhead = 224 << 10;  // what a copy moves in the time that starting one takes
constexpr std::size_t kLeastWorthwhileFragment = std::size_t{256} << 10;
constexpr std::size_t kHostFragment = std::size_t{128} << 10;  // stays in the processor's cache

// The wire can use the user's buffer, and so can a peer that stages.
bool goes_without_pool(const Transfer& transfer) {
  const std::uint64_t right = transfer.is_put ? UCT_MD_MEM_ACCESS_REMOTE_GET : UCT_MD_MEM_ACCESS_REMOTE_PUT;
  return transfer.access.direct && (transfer.key.direct() || (transfer.access.rights & right) != 0);
}

bool is_first_failure(const Fragment& fragment) {
  return fragment.transfer != nullptr && fragment.transfer->status == UCS_OK;
}

}  // namespace

ucs_status_t Initiator::start(const Transfer& wanted) {
  Link& link = *wanted.link;
  if (link.transfers_ >= kMaxTransfers) return UCS_ERR_NO_RESOURCE;
  if (!goes_without_pool(wanted)) {
    if (const Result<> opened = shop_.open_pool(); !opened) {
      shop_.complain(link, opened.error());
      return log::report(opened.error());
    }
  }
  shop_.schedule(link);
  Transfer& transfer = admit(wanted);
  transfer.fragment_size = fragment_size_for(transfer);
  link.unstarted_.push(transfer);
  return UCS_INPROGRESS;
}

ssize_t Initiator::put_packed(Link& link, uct_pack_callback_t pack, void* argument, RemoteBuffer to) {
  if (const Result<> opened = shop_.open_pool(); !opened) return log::report(opened.error());
  if (!link.unstarted_.empty() || link.fragments_ >= kMaxRequests) return UCS_ERR_NO_RESOURCE;
  if (link.pool_bytes_ != 0 && fair_share(link) < kMaxBuffered) return UCS_ERR_NO_RESOURCE;
  // The length is known only afterwards, and a block of the largest would waste most of itself.
  const auto room = shop_.own_room->take(kMaxBuffered);
  if (!room) return UCS_ERR_NO_RESOURCE;
  const std::size_t length = pack(shop_.pool->at(*room), argument);
  const std::size_t kept = length == 0 ? 0 : PoolAllocator::block_size(length);
  for (std::size_t unit = kept; unit < kMaxBuffered; unit += PoolAllocator::kUnit) {
    shop_.own_room->give_back(*room + unit, PoolAllocator::kUnit);
  }
  if (length == 0) return 0;

  Transfer& transfer =
      admit({.link = &link, .is_put = true, .remote = to.address, .key = to.key, .length = length});
  Fragment& fragment = *cut_fragment(transfer, length, length, false);
  fragment.pool = shop_.pool;
  fragment.offset = *room;
  link.pool_bytes_ += kept;
  shop_.enqueue(fragment, Step::queued);
  return static_cast<ssize_t>(length);
}

Transfer& Initiator::admit(const Transfer& wanted) {
  Transfer& transfer = transfers_.take();
  transfer = wanted;
  if (transfer.link->transfers_++ == 0) ++busy_links_;
  return transfer;
}

// A message that travels alone is cut so that its own copies overlap. In a stream, messages overlap each
// other, and large copies are the faster.
std::size_t Initiator::fragment_size_for(const Transfer& transfer) const {
  if (transfer.unpack != nullptr) return transfer.length;
  std::size_t size = kMaxFragment;
  if (transfer.access.route == Route::host && transfer.key.route() == Route::host) {
    size = kHostFragment;
  } else if (transfer.link->transfers_ == 1) {
    // In n parts it takes its bytes' time, a part's time and n overheads, which is least at this n.
    const auto parts =
        std::max(1L, std::lround(std::sqrt(static_cast<double>(transfer.length) / kBytesPerCopyOverhead)));
    size = std::min(size, (transfer.length / parts / PoolAllocator::kUnit + 1) * PoolAllocator::kUnit);
  }
  return shop_.pool != nullptr ? std::min(size, shop_.source.largest_fragment) : size;
}

// A link may hold as much as is free for each busy link. So n peers that have stopped answering leave
// about one part in n of the pool to the rest, until the shares come down to the least block.
std::size_t Initiator::fair_share(const Link& link) const {
  const std::size_t share = shop_.own_room->free_bytes() / std::max<std::size_t>(busy_links_, 1);
  return share > link.pool_bytes_ ? share - link.pool_bytes_ : 0;
}

bool Initiator::start_fragment(Link& link) {
  if (link.unstarted_.empty() || link.fragments_ >= kMaxRequests) return false;
  Transfer& transfer = link.unstarted_.front();
  std::size_t length = std::min(transfer.fragment_size, transfer.length - transfer.started);
  std::size_t least = length;
  const bool pooled = !goes_without_pool(transfer);
  if (pooled) {
    // A link that holds some of the pool waits for a whole fragment, and one that holds none takes what it
    // can.
    const std::size_t share = std::max(std::bit_floor(fair_share(link)), PoolAllocator::kUnit);
    if (link.pool_bytes_ != 0 &&
        fair_share(link) < std::min(PoolAllocator::block_size(length), kLeastWorthwhileFragment)) {
      return false;
    }
    if (transfer.unpack == nullptr) {
      length = std::min(length, share);
      least = std::min(length, link.pool_bytes_ == 0 ? PoolAllocator::kUnit : kLeastWorthwhileFragment);
    }
  }
  Fragment* fragment = cut_fragment(transfer, length, least, pooled);
  if (fragment == nullptr) return false;
  if (transfer.started == transfer.length) link.unstarted_.pop();

  if (transfer.is_put && pooled && transfer.access.allocation.runtime != nullptr) {
    shop_.start_copy(*fragment, transfer.access.allocation);
    return true;
  }
  if (transfer.is_put && pooled) Workshop::copy_on_host(*fragment);
  shop_.enqueue(*fragment, Step::queued);
  return true;
}

Fragment* Initiator::cut_fragment(Transfer& transfer, std::size_t length, std::size_t least, bool pooled) {
  std::optional<std::size_t> room;
  while (pooled && !(room = shop_.own_room->take(length))) {
    length = PoolAllocator::block_size(length) / 2;
    if (length < least || length < PoolAllocator::kUnit) return nullptr;
  }
  Link& link = *transfer.link;
  Fragment& fragment = shop_.new_fragment(link, transfer.is_put, transfer.local + transfer.started, length);
  fragment.transfer = &transfer;
  if (room) {
    fragment.pool = shop_.pool;
    fragment.offset = *room;
    link.pool_bytes_ += PoolAllocator::block_size(length);
  }
  transfer.started += length;
  ++transfer.fragments;
  ++link.fragments_;
  return &fragment;
}

bool Initiator::post(Fragment& fragment) {
  const Transfer& transfer = *fragment.transfer;
  const md::Access& access = transfer.access;
  const std::uint64_t remote = transfer.remote + (fragment.address - transfer.local);
  Link& link = *fragment.link;
  const Pool* pool = fragment.pool;

  if (transfer.key.direct()) {
    const WireAddress here =
        pool != nullptr ? pool->for_wire(fragment.offset) : WireAddress{fragment.address, access.local_key};
    const WireAddress there{remote, static_cast<std::uint32_t>(transfer.key.token())};
    if (!(fragment.sends ? link.write(here, there, fragment.length, transfer.key.needs_flush(), fragment)
                         : link.read(here, there, fragment.length, fragment))) {
      return false;
    }
    fragment.step = Step::moving;
    return true;
  }

  const Message request{.kind = fragment.sends ? Message::Kind::write : Message::Kind::read,
                        .tag = fragment.index,
                        .length = static_cast<std::uint32_t>(fragment.length),
                        .token = transfer.key.token(),
                        .address = remote,
                        .window = pool != nullptr ? pool->for_peer(fragment.offset)
                                                  : WireAddress{fragment.address, access.remote_key},
                        .window_needs_flush = pool == nullptr && access.needs_flush};
  if (!link.send_message(request)) return false;
  fragment.step = Step::asked;
  return true;
}

void Initiator::copied(Fragment& fragment) {
  if (fragment.step == Step::filling && fragment.status == UCS_OK && fragment.transfer != nullptr) {
    shop_.enqueue(fragment, Step::queued);
    return;
  }
  if (fragment.status != UCS_OK && is_first_failure(fragment)) {
    shop_.complain(*fragment.link, {fragment.status, "its GPU failed to copy the bytes"});
  }
  finish(fragment, fragment.status);
}

void Initiator::crossed(Fragment& fragment) {
  const Transfer* transfer = fragment.transfer;
  if (transfer != nullptr && !fragment.sends && fragment.pool != nullptr) {
    if (transfer->access.allocation.runtime != nullptr)
      return shop_.start_copy(fragment, transfer->access.allocation);
    if (transfer->unpack == nullptr) {
      Workshop::copy_on_host(fragment);
    } else {
      transfer->unpack(transfer->unpack_argument, fragment.pool->at(fragment.offset), fragment.length);
    }
  }
  finish(fragment, UCS_OK);
}

Result<> Initiator::take_reply(Link& link, const Message& reply) {
  auto& all = shop_.fragments.all();
  if (reply.tag >= all.size() || all[reply.tag].link != &link || all[reply.tag].step != Step::asked) {
    return fail(UCS_ERR_INVALID_PARAM, "a staging reply answers no request");
  }
  Fragment& fragment = all[reply.tag];
  if (reply.status == UCS_OK) {
    crossed(fragment);
    return {};
  }
  if (is_first_failure(fragment)) {
    const Error error = error_in(reply);
    shop_.complain(link, error);
    log::error("the peer refused a {} of {} bytes: {}", fragment.sends ? "put" : "get",
               fragment.transfer->length, error.message);
  }
  finish(fragment, reply.status);
  return {};
}

void Initiator::finish(Fragment& fragment, ucs_status_t status) {
  Link& link = *fragment.link;
  Transfer* transfer = fragment.transfer;
  if (fragment.pool != nullptr) {
    shop_.own_room->give_back(fragment.offset, fragment.length);
    link.pool_bytes_ -= PoolAllocator::block_size(fragment.length);
  }
  --link.fragments_;
  if (transfer != nullptr && status == UCS_OK) {
    shop_.counters.add_transfer(transfer->access.route, transfer->key.route(), fragment.length);
  }
  shop_.recycle(fragment);
  if (transfer == nullptr) return;
  if (status != UCS_OK) stop(*transfer, status);
  if (--transfer->fragments == 0 && transfer->started == transfer->length) finished_.push(*transfer);
}

// Only the first in line can be partly started.
void Initiator::stop(Transfer& transfer, ucs_status_t status) {
  if (transfer.status == UCS_OK) transfer.status = status;
  if (transfer.started == transfer.length) return;
  transfer.link->unstarted_.pop();
  transfer.started = transfer.length;
}

// No copy is running.
void Initiator::cancel(Link& link, ucs_status_t status) {
  while (!link.unstarted_.empty()) {
    Transfer& transfer = link.unstarted_.front();
    stop(transfer, status);
    if (transfer.fragments == 0) finished_.push(transfer);
  }
  link.outbox_.remove_if([&](Fragment& fragment) {
    if (fragment.is_request) return false;
    finish(fragment, status);
    return true;
  });
  if (link.fragments_ == 0) return;
  for (Fragment& fragment : shop_.fragments.all()) {
    if (fragment.link != &link || fragment.transfer == nullptr) continue;
    Transfer& transfer = *std::exchange(fragment.transfer, nullptr);
    stop(transfer, status);
    if (--transfer.fragments == 0) finished_.push(transfer);
  }
}

void Initiator::run_completions_of(const Link& link) {
  Queue<Transfer> own;
  finished_.remove_if(
      [&](Transfer& transfer) { return transfer.link == &link && (own.push(transfer), true); });
  run_completions(own);
}

unsigned Initiator::run_completions(Queue<Transfer>& finished) {
  unsigned count = 0;
  for (; !finished.empty(); ++count) {
    Transfer& transfer = finished.pop();
    Link& link = *transfer.link;
    uct_completion_t* completion = transfer.completion;
    const ucs_status_t status = transfer.status;
    transfers_.give_back(transfer);
    if (--link.transfers_ == 0) --busy_links_;
    if (completion == nullptr && link.unreported_ == UCS_OK) link.unreported_ = status;
    ucx::complete(completion, status);
  }
  return count;
}

}  // namespace skua::transfer
