#include "tl/transfer/peer_mapper.h"

#include <algorithm>

#include "md/gpu/vendors.h"

namespace skua::transfer {
namespace {

using md::Directory;

constexpr std::size_t kRoles = 2;  // each waits for one mapping at most

}  // namespace

Result<> PeerMapper::check_key(const LocalPeer& peer, std::uint64_t token, md::Range range,
                               std::uint64_t right) {
  if (Directory::slot_of(token) == 0) return {};
  const Directory::Key& key = peer.directory->key(token);
  if (peer.directory->is_deregistered(token)) return md::no_such_key();
  return md::check_access(key.range, key.rights, range, right);
}

Paths PeerMapper::possible_paths(LocalPeer& peer, const md::Allocation& user, std::uint64_t token) {
  Paths paths;
  const Settings& settings = resources_.registry.settings();
  const auto both_allow = [&](Route route) {
    return peer.directory->allows(route) && settings.allows(route);
  };
  const bool ipc = both_allow(Route::ipc);
  const bool relay = both_allow(Route::relay);
  if (Directory::slot_of(token) == 0 || (!ipc && !relay)) return paths;

  const Directory::Key& key = peer.directory->key(token);
  const LocalPeer::Pairing& gpus = pairing(peer, user, key);
  if (!gpus.has_access) return paths;
  paths.set(Path::ipc, ipc && (key.shareable || peer.is_this_process) &&
                           key.leases.is_open(Directory::generation_of(token)));
  paths.set(Path::relay, relay && gpus.relays);
  return paths;
}

void PeerMapper::stop_relaying(LocalPeer& peer, const md::Allocation& user, std::uint64_t token) {
  pairing(peer, user, peer.directory->key(token)).relays = false;
}

PeerMapper::Sharing PeerMapper::sharing_with(const LocalPeer& peer, const md::Allocation& user,
                                             std::uint64_t token) {
  const md::Device& device = user.runtime->devices()[user.device];
  if (device.id != peer.directory->key(token).device) return Sharing::none;
  return device.is_time_sliced && !peer.is_this_process ? Sharing::time_sliced : Sharing::side_by_side;
}

LocalPeer::Pairing& PeerMapper::pairing(LocalPeer& peer, const md::Allocation& user,
                                        const Directory::Key& key) {
  for (LocalPeer::Pairing& known : peer.pairings) {
    if (known.runtime == user.runtime && known.device == user.device && known.peer_device == key.device) {
      return known;
    }
  }
  const Result<> access = md::vendor_of(*user.runtime).device_type == key.vendor
                              ? user.runtime->check_peer_access(user.device, key.device)
                              : fail(UCS_ERR_UNSUPPORTED, "the peer's GPU is another vendor's");
  if (!access) {
    resources_.announce_downgrade(fmt::format(
        "staging instead of zero-copy within the host: {}. Fix: place ranks that exchange much on GPUs with "
        "peer access; `skua_info` lists the pairs",
        access.error().message));
  }
  return peer.pairings.emplace_back(LocalPeer::Pairing{user.runtime, user.device, key.device, bool(access)});
}

Result<md::Import*> PeerMapper::locate(Link& link, const md::Allocation& user, std::uint64_t token,
                                       std::uintptr_t address) {
  const LocalPeer& peer = *link.local_peer();
  if (md::Import* import = imports_.find(*peer.directory, user, address)) {
    if (import->refusal) return fail(UCS_ERR_UNREACHABLE, "{}", import->refusal->message);
    return import;
  }
  // Drivers do not map a process's memory into itself. Only the owner can tell a stale key from a good one.
  if (peer.is_this_process) {
    const auto exported = md::Registry::export_in_process(token, address);
    SKUA_TRY(exported);
    return &imports_.add_own(*peer.directory, user, *exported);
  }

  LinkState& state = link.state;
  const auto refused = std::ranges::find_if(state.refused_maps, [&](const LinkState::MapRequest& request) {
    return request.token == token && request.address == address;
  });
  if (refused != state.refused_maps.end()) {
    const Error error = refused->refusal.value_or(Error{});
    state.refused_maps.erase(refused);
    return error;
  }
  if (!state.unanswered_map &&
      send_message(link, {.kind = Message::Kind::map, .token = token, .address = address})) {
    state.unanswered_map = {token, address, user};
  }
  return nullptr;
}

Result<> PeerMapper::take_mapping(Link& link, const Message& answer) {
  LinkState& state = link.state;
  if (!state.unanswered_map) return fail(UCS_ERR_INVALID_PARAM, "a mapping answers no request");
  LinkState::MapRequest request = *std::exchange(state.unanswered_map, {});

  const auto import = [&]() -> Result<md::Import*> {
    if (answer.status != UCS_OK) return error_in(answer);
    const SharedAllocation& shared = *answer.shared;
    const md::Export exported{
        {shared.base, shared.base + shared.length},
        {shared.slot, shared.generation},
        {shared.handle, shared.has_descriptor ? link.take_descriptor() : FileDescriptor()}};
    if (shared.has_descriptor && !exported.handle.descriptor)
      return system_failure("taking its handle", EMFILE);
    if (!exported.range.holds({request.address, request.address + 1})) {
      return fail(UCS_ERR_INVALID_PARAM, "the peer shared another allocation");
    }
    return imports_.add(*link.local_peer()->directory, request.user, exported);
  }();
  if (import) {
    if ((*import)->refusal) announce_refusal(*(*import)->refusal);
    return {};
  }
  const ucs_status_t status = import.error().status;
  if (status != UCS_ERR_BUSY && status != UCS_ERR_INVALID_ADDR) announce_refusal(import.error());
  request.refusal = import.error();
  if (state.refused_maps.size() == kRoles) state.refused_maps.erase(state.refused_maps.begin());
  state.refused_maps.push_back(std::move(request));
  return {};
}

void PeerMapper::announce_refusal(const Error& error) {
  resources_.announce_downgrade(
      fmt::format("cannot map a peer's GPU memory, so transfers take a slower route: {}. Fix: let both "
                  "processes see both "
                  "GPUs, and in containers share their IPC namespace",
                  error.message));
}

Result<> PeerMapper::start_copy(Fragment& fragment, const md::Allocation& user, md::Import& import,
                                std::uint64_t token, std::uintptr_t remote) {
  fragment.import = &import;
  fragment.import_token = token;
  ++import.users;
  return resources_.copy_within_gpus(fragment, user, import.address_of(remote));
}

}  // namespace skua::transfer
