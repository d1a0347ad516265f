#include "tl/shm/interface.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ctime>

#include "base/log.h"
#include "base/random.h"
#include "base/ucx/endpoint_operations.h"
#include "tl/shm/costs.h"
#include "tl/shm/endpoint.h"

namespace skua::shm {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kPollsPerClockRead = 16;
constexpr unsigned kAcceptsAtOnce = 64;
constexpr std::chrono::microseconds kTendingInterval = 10ms;
constexpr std::chrono::milliseconds kSweepInterval = 200ms;  // of mappings whose memory its owner has freed

std::uint64_t coarse_ms() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

Result<std::uint64_t> read_address(const void* address, std::optional<std::size_t> length) {
  if (address == nullptr) return fail(UCS_ERR_INVALID_PARAM, "the peer's skua_shm address is missing");
  return decode_address({static_cast<const std::byte*>(address), length.value_or(kAddressSize)});
}

FileDescriptor any_descriptor() { return FileDescriptor(eventfd(0, EFD_CLOEXEC)); }

}  // namespace

Result<std::unique_ptr<ucx::Interface>> Interface::open(const ucx::InterfaceArguments& arguments) {
  auto events = wire::Events::open();
  SKUA_TRY(events);
  auto interface = std::make_unique<Interface>(arguments, std::move(*events));
  Listener& listener = interface->listener_;
  SKUA_TRY(listener.listen(interface->name_, interface->registry().settings().shm_dir));
  for (const int fd : listener.fds()) SKUA_TRY(interface->events().watch(fd, &listener));
  return std::unique_ptr<ucx::Interface>(std::move(interface));
}

Interface::Interface(const ucx::InterfaceArguments& arguments, wire::Events events)
    : wire::Interface(arguments, ucx::endpoint_operations<Endpoint>(), std::move(events),
                      {.open = [this] { return Result(transfer::WirePool{own_->pool}); }, .shared = true}),
      offer_(domain(), arguments.parameters),
      name_(wire::name_with_role(random_bits(), offer_.role())),
      spare_(any_descriptor()) {}

Interface::~Interface() {
  connections_.clear();
  shut_down();
}

void Interface::describe(uct_iface_attr_t& attributes) const {
  auto& cap = attributes.cap;
  cap.flags = UCT_IFACE_FLAG_AM_SHORT | UCT_IFACE_FLAG_AM_BCOPY | UCT_IFACE_FLAG_PUT_SHORT |
              UCT_IFACE_FLAG_PUT_BCOPY | UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_BCOPY |
              UCT_IFACE_FLAG_GET_ZCOPY | UCT_IFACE_FLAG_PENDING | UCT_IFACE_FLAG_CB_SYNC |
              UCT_IFACE_FLAG_CONNECT_TO_IFACE | UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE |
              UCT_IFACE_FLAG_EP_CHECK;
  cap.event_flags = UCT_IFACE_FLAG_EVENT_SEND_COMP | UCT_IFACE_FLAG_EVENT_RECV | UCT_IFACE_FLAG_EVENT_FD;
  cap.am.max_short = Endpoint::kMaxShort;
  cap.am.max_iov = SIZE_MAX;
  cap.put.max_short = Endpoint::kMaxShortPut;
  cap.am.max_bcopy = cap.put.max_bcopy = cap.get.max_bcopy = Endpoint::kMaxBcopy;
  cap.put.max_zcopy = cap.get.max_zcopy = SIZE_MAX;
  cap.put.max_iov = cap.get.max_iov = 1;
  cap.am.opt_zcopy_align = cap.put.opt_zcopy_align = cap.get.opt_zcopy_align = 1;
  cap.am.align_mtu = cap.put.align_mtu = cap.get.align_mtu = 1;
  advertise_atomics(attributes);
  attributes.device_addr_len = Location::kSize;
  attributes.iface_addr_len = kAddressSize;
  advertise_costs(offer_, registry().settings(), attributes);  // last: it takes flags away
}

void Interface::estimate(const ucx::CostQuestion& question, ucx::Costs& costs) const {
  costs = costs_of(offer_, registry().settings(), question);
}

std::size_t Interface::max_put_list() const { return Endpoint::kMaxPutList; }

void Interface::write_device_address(uct_device_addr_t* address) const {
  std::memcpy(address, encode(listener_.location()).data(), Location::kSize);
}

void Interface::write_address(uct_iface_addr_t* address) const {
  std::memcpy(address, encode_address(name_).data(), kAddressSize);
}

Result<> Interface::reaches(const ucx::PeerAddress& peer) const {
  SKUA_TRY(listener_.reaches(peer, domain().carries_host()));
  if (peer.interface == nullptr) return {};
  const auto worker = read_address(peer.interface, peer.interface_length);
  SKUA_TRY(worker);
  return wire::check_roles(name_, *worker);
}

Result<std::uint64_t> Interface::worker_at(const ucx::PeerAddress& peer) const {
  SKUA_TRY(reaches(peer));
  return read_address(peer.interface, peer.interface_length);
}

Result<std::unique_ptr<ucx::Endpoint>> Interface::connect(const ucx::PeerAddress& peer) {
  const auto worker = worker_at(peer);
  SKUA_TRY(worker);
  return std::unique_ptr<ucx::Endpoint>(std::make_unique<Endpoint>(*this, *worker));
}

bool Interface::flush_wire() { return std::ranges::all_of(tended_, &Connection::is_introduced); }

// One for all endpoints: UCP leaves an endpoint behind for each that a peer has made and closed.
Result<Connection*> Interface::connection_to(std::uint64_t peer) {
  if (const auto known = outgoing_.find(peer); known != outgoing_.end()) return known->second;
  SKUA_TRY(open_shared());
  auto made = Connection::dial(*this, peer);
  SKUA_TRY(made);
  Connection& connection = adopt(std::move(*made));
  tend_to(connection);
  return outgoing_[peer] = &connection;
}

void Interface::stop_offering(const Connection& connection) {
  const auto known = outgoing_.find(connection.peer());
  if (known != outgoing_.end() && known->second == &connection) outgoing_.erase(known);
}

Result<> Interface::open_shared() {
  if (own_ != nullptr) return {};
  auto pool = shared().host_pool();
  SKUA_TRY(pool);
  auto directory = registry().directory();
  SKUA_TRY(directory);
  auto doorbell = SharedMemory::create("skua-doorbell", Doorbell::kSharedBytes);
  SKUA_TRY(doorbell);
  own_ = std::make_shared<Peer>(Peer{{*pool, *directory, true}, std::move(*doorbell)});
  doorbell_ = &own_->doorbell();
  // Nobody asks a worker that UCP believes to be armed before it sleeps.
  doorbell_->fall_asleep();
  keep_progressing(true);
  return {};
}

std::array<int, 3> Interface::shared_descriptors() const {
  return {own_->pool->fd(), own_->directory->fd(), own_->doorbell_memory.fd()};
}

// One for both connections with a peer, so that its pool is pinned once and its buffers are mapped once.
Result<std::shared_ptr<Peer>> Interface::shared_by(std::uint64_t peer,
                                                   std::span<const FileDescriptor> descriptors) {
  if (peer == name_) return own_;
  std::erase_if(peers_, [](const auto& entry) { return entry.second.expired(); });
  if (auto known = peers_[peer].lock()) return known;
  auto pool = transfer::HostPool::attach(descriptors[0]);
  SKUA_TRY(pool);
  auto directory = md::Directory::attach(descriptors[1]);
  SKUA_TRY(directory);
  auto doorbell = SharedMemory::attach(descriptors[2], Doorbell::kSharedBytes, Doorbell::kSharedBytes);
  SKUA_TRY(doorbell);
  const std::shared_ptr<Peer> made(
      new Peer{{*pool, *directory, (*directory)->is_of_this_process()}, std::move(*doorbell)},
      [this](Peer* gone) {
        engine().sweep_mappings(gone);
        delete gone;
      });
  peers_[peer] = made;
  return made;
}

Connection& Interface::adopt(std::unique_ptr<Connection> connection) {
  if (free_bells_.empty()) {
    free_bells_.push_back(connections_.size());
    connections_.emplace_back();
  }
  const std::uint32_t bell = connection->bell = free_bells_.back();
  free_bells_.pop_back();
  return *(connections_[bell] = std::move(connection));
}

void Interface::poll_ring_of(Connection& connection) {
  if (connection.awaits_welcome()) read_sockets_next();
  connection.had_news = true;
  if (connection.polled) return;
  polled_.push_back(&connection);
  connection.polled = true;
}

void Interface::tend_to(Connection& connection) {
  if (connection.tended) return;
  tended_.push_back(&connection);
  connection.tended = true;
  if (!progress_enabled()) events().wake_within(kTendingInterval);
}

unsigned Interface::keep_time() {
  polls_until_clock_ = kPollsPerClockRead;
  const std::uint64_t now = coarse_ms();
  const bool ticked = std::exchange(now_ms_, now) != now;
  if (ticked) stop_polling_quiet_rings();
  if (!std::exchange(sockets_due_, false) && !ticked) return 0;
  const unsigned count = read_sockets();
  tend_connections();
  if (has_mappings() && std::chrono::milliseconds(now - swept_at_ms_) >= kSweepInterval / 2) {
    swept_at_ms_ = now;
    engine().sweep_mappings();
  }
  return count;
}

unsigned Interface::poll() {
  unsigned count = 0;
  if (--polls_until_clock_ == 0) [[unlikely]]
    count = keep_time();
  if (doorbell_ != nullptr && doorbell_->has_rung()) [[unlikely]] {
    ++count;
    doorbell_->answer([&](std::size_t bell) {
      for (; bell < connections_.size(); bell += Doorbell::kBells) {
        if (connections_[bell] != nullptr) poll_ring_of(*connections_[bell]);
      }
    });
  }
  for (Connection* connection : polled_) {
    if (!connection->has_news()) continue;
    connection->had_news = true;
    count += connection->read_ring();
  }
  return count;
}

bool Interface::prepare_to_sleep(unsigned /*events*/) {
  read_sockets_next();
  for (Connection* connection : polled_) connection->had_news = false;
  stop_polling_quiet_rings();
  if (!polled_.empty() || (doorbell_ != nullptr && !doorbell_->fall_asleep())) return false;
  if (!tended_.empty()) events().wake_within(kTendingInterval);
  if (has_mappings()) events().wake_within(kSweepInterval);
  return events().visit_ready([](void* /*cookie*/) {}) == 0;
}

void Interface::read_sockets_next() {
  sockets_due_ = true;
  polls_until_clock_ = 1;
}

unsigned Interface::read_sockets() {
  unsigned count = 0;
  events().visit_ready([&](void* cookie) {
    if (cookie == &listener_) {
      for (unsigned left = kAcceptsAtOnce; left > 0 && accept_one() != 0; --left) ++count;
    } else if (cookie != nullptr) {
      count += static_cast<Connection*>(cookie)->read_socket();
    }
  });
  return count;
}

unsigned Interface::accept_one() {
  auto socket = listener_.accept();
  const int error = socket ? 0 : socket.error().system_error;
  if (error != 0 && error != EMFILE && error != ENFILE) return 0;

  const auto refuse = [](const Socket& peer, const Error& why) {
    (void)peer.send({Notice::Kind::refusal, static_cast<std::uint32_t>(why.system_error)});
    if (log::first_time(why.message)) log::warn("skua_shm refused a connection: {}", why.message);
    return 1U;
  };
  if (!socket) {
    spare_.reset();
    unsigned count = 0;
    if (const auto unwanted = listener_.accept()) count = refuse(*unwanted, socket.error());
    spare_ = any_descriptor();
    return count;
  }
  if (!socket->is_same_user())
    return refuse(*socket, {UCS_ERR_REJECTED, "it came from another user", EACCES});
  if (const Result<> opened = open_shared(); !opened) return refuse(*socket, opened.error());
  if (auto connection = Connection::answer(*this, std::move(*socket))) {
    adopt(std::move(*connection)).read_socket();
  } else {
    log::report(connection.error());
  }
  return 1;
}

void Interface::stop_polling_quiet_rings() {
  std::erase_if(polled_, [](Connection* connection) {
    connection->polled = std::exchange(connection->had_news, false) || !connection->stop_polling();
    return !connection->polled;
  });
}

void Interface::tend_connections() {
  for (Connection* connection : std::exchange(tended_, {})) {
    connection->tend(now_ms_);
    connection->tended = false;
    if (connection->is_finished()) {
      std::erase(polled_, connection);
      free_bells_.push_back(connection->bell);
      connections_[connection->bell].reset();
    } else if (connection->needs_tending()) {
      tend_to(*connection);
    }
  }
}

}  // namespace skua::shm
