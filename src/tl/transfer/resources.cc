#include "tl/transfer/resources.h"

#include <algorithm>
#include <bit>

#include "base/log.h"

namespace skua::transfer {

bool send_message(Link& link, const Message& message, int fd) {
  std::array<std::byte, kMaxMessageSize> room;
  const std::span<const std::byte> bytes(room.data(), encode(message, room));
  return fd < 0 ? link.send(bytes) : link.send_with_descriptor(bytes, fd);
}

Result<> Resources::open_host_pool() {
  if (host_.pool != nullptr) return {};
  auto opened = source_.open();
  SKUA_TRY(opened);
  host_ = std::move(*opened);
  const PoolBudget& budget =
      is_local() ? host_.pool->for_local_initiators : host_.pool->for_network_initiators;
  if (source_.largest_fragment == 0) source_.largest_fragment = std::bit_floor(budget.limit() / 8);
  source_.largest_fragment = std::clamp(source_.largest_fragment, PoolAllocator::kUnit, kMaxFragment);
  return {};
}

void Resources::copy_with_host(Fragment& fragment, const md::Allocation& user, HostPool& pool,
                               std::size_t offset) {
  const auto on_gpu = pool.pin(user, offset);
  fragment.user = &user;
  fragment.copy = {pool.at(offset), on_gpu.value_or(0), fragment.address, fragment.length};
  ++fragment.link->state.copies;
  copies.add(fragment, fragment.sends ? md::Direction::to_host : md::Direction::to_device,
             on_gpu.has_value());
}

Result<> Resources::copy_within_gpus(Fragment& fragment, const md::Allocation& user,
                                     std::uintptr_t other_end) {
  const bool sends = fragment.sends;
  const md::Allocation& other =
      fragment.import != nullptr && fragment.import->own ? fragment.import->own->allocation : user;
  fragment.user = &user;
  fragment.crosses_gpus =
      fragment.import != nullptr &&
      fragment.import->owner->key(fragment.import_token).device != user.runtime->devices()[user.device].id;
  fragment.copy = {nullptr, sends ? fragment.address : other_end, sends ? other_end : fragment.address,
                   fragment.length};
  if (!copies.add_within_gpus(fragment, sends ? other : user, sends ? user : other)) {
    return fail(UCS_ERR_UNSUPPORTED, "the driver has no queue for copies within GPUs");
  }
  ++fragment.link->state.copies;
  return {};
}

void Resources::schedule(Link& link) {
  if (link.state.scheduled) return;
  scheduled.push_back(&link);
  link.state.scheduled = true;
}

void Resources::enqueue(Fragment& fragment) {
  fragment.link->state.outbox.push(fragment);
  schedule(*fragment.link);
}

void Resources::notify_peer(Link& link, const Error& error) {
  if (is_users_mistake(error.status)) return;
  link.state.error_notice = error;
  send_error_notice(link);
  if (link.state.error_notice) schedule(link);
}

void Resources::send_error_notice(Link& link) {
  std::optional<Error>& error = link.state.error_notice;
  if (error &&
      send_message(link,
                   {.kind = Message::Kind::error_notice, .status = error->status, .cause = error->message})) {
    error.reset();
  }
}

void Resources::announce_downgrade(const std::string& message) {
  if (!log::first_time(message)) return;
  counters.add(Counter::downgrades);
  log::warn("{}", message);
}

}  // namespace skua::transfer
