#include "gtest/tl/model/actor.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "sim/control.h"
#include "tl/wire/ucp_settings.h"

namespace skua::test::model {
namespace {

// VMM areas lie across two chunks.
std::size_t offset_in_buffer(Memory memory, std::size_t length) {
  const std::size_t chunk = memory == Memory::cuda_vmm_fd ? 20 * kMiB : 2 * kMiB;
  return name_of(memory).starts_with("cuda-vmm") ? chunk - length / 16 * 8 : 8;
}

class Area {
 public:
  Area(ucp_context_h context, const Operation& order, Mailbox::Key& key)
      : context_(context),
        offset_(offset_in_buffer(order.memory, order.length)),
        length_(order.length),
        buffer_(order.memory, offset_ + length_) {
    if (order.area < kTargets) write(order.value, 0, length_);
    if (!order.option) return;
    ucp_mem_map_params_t range{};
    range.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    range.address = data() + kGuard;
    range.length = length_ - 2 * kGuard;
    require(ucp_mem_map(context, &range, &handle), "ucp_mem_map");
    void* packed = nullptr;
    std::size_t size = 0;
    require(ucp_rkey_pack(context, handle, &packed, &size), "ucp_rkey_pack");
    std::memcpy(key.packed.data(), packed, std::min(size, key.packed.size()));
    ucp_rkey_buffer_release(packed);
    key.address = reinterpret_cast<std::uintptr_t>(data());
  }
  Area(const Area&) = delete;
  Area& operator=(const Area&) = delete;
  ~Area() { unmap(); }

  ucs_status_t unmap() {
    return handle != nullptr ? ucp_mem_unmap(context_, std::exchange(handle, nullptr)) : UCS_OK;
  }

  std::byte* data() const { return buffer_.data() + offset_; }
  void write(std::uint64_t seed, std::size_t at, std::size_t length) {
    buffer_.write_pattern(seed, offset_ + at, length);
  }
  void blank(std::size_t at, std::size_t length) { buffer_.fill(kBlank, offset_ + at, length); }
  void copy_to(Bytes& copy, std::size_t at, std::size_t length) const {
    buffer_.download(offset_ + at, {&copy[at], length});
  }
  void copy_to(Bytes& copy) const { copy_to(copy, 0, length_); }

  ucp_mem_h handle = nullptr;

 private:
  ucp_context_h context_;
  std::size_t offset_;
  std::size_t length_;
  bench::Buffer buffer_;
};

class Actor {
 public:
  Actor(int rank, Mailboxes& mailboxes, int channel, Habits habits)
      : mailboxes_(mailboxes), own_(mailboxes[rank]), channel_(channel), habits_(habits) {
    own_.card = rank_.card(card_buffer_);
  }
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  ~Actor() {
    for (Peer& peer : peers_) forget_keys(peer);
  }

  void run() {
    for (Cue cue{}; !leaving_;) {
      wait_until([&] { return recv(channel_, &cue, sizeof cue, asleep_ ? 0 : MSG_DONTWAIT) > 0; }, true);
      asleep_ = false;
      const std::span list(&own_.operations[cue.first], cue.end - cue.first);
      // First, so that the operations follow each other closely.
      for (const Operation& operation : list) prepare(operation);
      for (Operation& operation : list) start(operation);
      wait_until([&] { return std::ranges::all_of(open_, may_be_unmatched, &Open::operation); });
      ::send(channel_, "", 1, MSG_NOSIGNAL);
    }
  }

 private:
  struct Peer {
    Rank::Peer* connection = nullptr;
    std::array<ucp_rkey_h, kTargets> keys{};
    std::array<std::uint64_t, kTargets> addresses{};
  };
  struct Open {
    Operation* operation;
    void* request;
  };

  static bool may_be_unmatched(const Operation* operation) {
    return operation->verb == Verb::receive && operation->expect == Expect::either;
  }

  // A lost wake-up shows as a hang.
  template <class Condition>
  void wait_until(Condition reached, bool idle = false) {
    pollfd events[] = {{-1, POLLIN, 0}, {idle ? channel_ : -1, POLLIN, 0}};
    require(ucp_worker_get_efd(rank_.worker, &events[0].fd), "ucp_worker_get_efd");
    for (bool quiet = false; collect(), !reached(); quiet = rank_.progress() == 0) {
      if (!quiet) continue;
      if ((idle || !habits_.polls) && ucp_worker_arm(rank_.worker) == UCS_OK) {
        if (collect(), reached()) return;
        poll(events, 2, -1);
      } else {
        std::this_thread::yield();
      }
    }
  }

  void collect() {
    std::erase_if(open_, [&](const Open& open) {
      const ucs_status_t status = Rank::collect(open.request);
      try {
        if (status == UCS_OK) use_at_once(*open.operation);
      } catch (const std::runtime_error&) {  // the injected failure met our own copy
        use_at_once(*open.operation);
      }
      open.operation->status = status;
      return status != UCS_INPROGRESS;
    });
  }

  void prepare(const Operation& operation) {
    if (!operation.has_local_end()) return;
    Area& area = *areas_[operation.local];
    if (operation.verb == Verb::put || operation.verb == Verb::send) {
      area.write(operation.value, operation.local_at, operation.length);
    } else {
      area.blank(operation.local_at - kGuard, operation.length + 2 * kGuard);
    }
  }

  // A completion that comes too early leaves wrong bytes.
  void use_at_once(const Operation& operation) {
    if (operation.verb == Verb::put || operation.verb == Verb::send) {
      areas_[operation.local]->blank(operation.local_at, operation.length);
    } else if (operation.has_local_end()) {
      areas_[operation.local]->copy_to(own_.evidence.areas[operation.local], operation.local_at - kGuard,
                                       operation.length + 2 * kGuard);
    } else if (operation.verb == Verb::watch) {
      areas_[operation.area]->copy_to(own_.evidence.watched[operation.area], operation.at, operation.length);
    }
  }

  void start(Operation& operation) {
    const Verb verb = operation.verb;
    if (verb > Verb::flush && verb != Verb::flush_all) {
      operation.status = carry_out(operation);
      return;
    }
    open_.push_back({&operation, post(operation)});
    collect();
    if (verb == Verb::flush || verb == Verb::flush_all)
      wait_until([&] { return operation.status != UCS_INPROGRESS; });
    has_sent_ |= verb == Verb::send;
    if (verb != Verb::flush_all) return;
    // A first rendezvous has UCP connect its endpoint, and meanwhile leave errors to the next flush.
    if (std::exchange(has_sent_, false) && flushes_endpoints_ && operation.expect == Expect::either &&
        operation.status == UCS_OK) {
      operation.status = flush_again();
    }
    // UCP ends a worker's flush at the first error, so it is the next one that waits for the other peers.
    // Each peer can have one error of a transfer and one of its endpoint.
    for (int errors = 1; operation.status != UCS_OK && flush_again() != UCS_OK; ++errors) {
      if (errors == 2 * (kRanks - 1)) throw std::runtime_error("a worker's flush reports errors without end");
    }
  }

  ucs_status_t flush_again() {
    void* request = rank_.flush_worker();
    ucs_status_t status = UCS_INPROGRESS;
    wait_until(
        [&] { return status != UCS_INPROGRESS || (status = Rank::collect(request)) != UCS_INPROGRESS; });
    return status;
  }

  void* post(Operation& operation) {
    const Peer& peer = peers_[operation.peer];
    if (operation.verb == Verb::flush_all) return rank_.flush_worker();
    ucp_request_param_t how{};
    ucp_ep_h endpoint = peer.connection->endpoint;
    ucp_rkey_h key = peer.keys[operation.area];
    const std::uint64_t remote = peer.addresses[operation.area] + operation.at;
    std::byte* local =
        operation.has_local_end() ? areas_[operation.local]->data() + operation.local_at : nullptr;
    if (local != nullptr && operation.option) {
      how.memh = areas_[operation.local]->handle;
      how.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND | (how.memh != nullptr ? UCP_OP_ATTR_FIELD_MEMH : 0);
    }
    const std::size_t length = local != nullptr ? operation.length : 0;
    switch (operation.verb) {
      case Verb::put:
        return ucp_put_nbx(endpoint, local, length, remote, key, &how);
      case Verb::get:
        return ucp_get_nbx(endpoint, local, length, remote, key, &how);
      case Verb::send:
      case Verb::notify:
        return ucp_tag_send_nbx(endpoint, local, length, operation.value, &how);
      case Verb::receive:
      case Verb::watch:
        return rank_.receive(local, length, operation.value);
      case Verb::flush:
        return rank_.flush(*peer.connection);
      default:
        how.op_attr_mask =
            UCP_OP_ATTR_FIELD_DATATYPE | (operation.option ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
        how.datatype = ucp_dt_make_contig(operation.length);
        how.reply_buffer = &(operation.fetched = operation.swap);
        return ucp_atomic_op_nbx(endpoint, operation.atomic, &operation.value, 1, remote, key, &how);
    }
  }

  ucs_status_t carry_out(const Operation& operation) {
    Peer& peer = peers_[operation.peer];
    switch (operation.verb) {
      case Verb::close:
      case Verb::abort:
        return peer.connection != nullptr ? rank_.close(*peer.connection, operation.verb == Verb::abort)
                                          : UCS_OK;
      case Verb::connect:
        forget_keys(peer);
        peer.connection = &rank_.connect(mailboxes_[operation.peer].card);
        break;
      case Verb::learn:
        return learn(peer, operation.area, mailboxes_[operation.peer].keys[operation.area]);
      case Verb::fence:
        return ucp_worker_fence(rank_.worker);
      case Verb::allocate:
        areas_[operation.area].emplace(rank_.context, operation, own_.keys[operation.area]);
        break;
      case Verb::unmap:
        return areas_[operation.area]->unmap();
      case Verb::inject:
        if (sim_ != nullptr) sim_->fail(operation.rule.data());
        break;
      case Verb::die:
        raise(SIGKILL);
        break;
      case Verb::settle:
        settle();
        break;
      case Verb::dump:
        dump();
        break;
      default:
        asleep_ = operation.verb == Verb::sleep;
        leaving_ = operation.verb == Verb::leave;
    }
    return UCS_OK;
  }

  static ucs_status_t learn(Peer& peer, int area, const Mailbox::Key& key) {
    if (peer.keys[area] != nullptr) ucp_rkey_destroy(std::exchange(peer.keys[area], nullptr));
    peer.addresses[area] = key.address;
    return ucp_ep_rkey_unpack(peer.connection->endpoint, key.packed.data(), &peer.keys[area]);
  }

  static void forget_keys(Peer& peer) {
    for (ucp_rkey_h key : std::exchange(peer.keys, {})) {
      if (key != nullptr) ucp_rkey_destroy(key);
    }
  }

  void settle() {
    // What the senders have finished is on its way, unless they failed.
    rank_.until([&] { return collect(), open_.empty(); }, 20ms);
    for (const Open& open : open_) ucp_request_cancel(rank_.worker, open.request);
    wait_until([&] { return open_.empty(); });
    if (sim_ != nullptr) sim_->fail("");
  }

  void dump() {
    for (int area = 0; area < kTargets; ++area) areas_[area]->copy_to(own_.evidence.areas[area]);
    void* core = dlopen("libskuacore.so.0", RTLD_LAZY | RTLD_NOLOAD);
    const auto read =
        reinterpret_cast<void (*)(std::uint64_t*, std::size_t)>(dlsym(core, "skua_core_read_counters"));
    read(own_.counters.data(), own_.counters.size());
  }

  Mailboxes& mailboxes_;
  Mailbox& own_;
  int channel_;
  Habits habits_;
  bool asleep_ = false;
  bool leaving_ = false;
  bool has_sent_ = false;  // since the worker's last flush
  const bool flushes_endpoints_ = wire::UcpSettings().flushes_endpoints();
  sim::Control* sim_ = sim::control();
  Guarded card_buffer_{Memory::host, 8};
  Rank rank_{{.features = UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64,
              .errors = habits_.atomics ? UCP_ERR_HANDLING_MODE_NONE : UCP_ERR_HANDLING_MODE_PEER}};
  std::array<std::optional<Area>, kAreas> areas_;
  std::array<Peer, kRanks> peers_;
  std::vector<Open> open_;
};

}  // namespace

void act(int rank, Mailboxes& mailboxes, int channel, Habits habits) {
  Actor actor(rank, mailboxes, channel, habits);
  actor.run();
}

}  // namespace skua::test::model
