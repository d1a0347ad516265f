#include "tl/transfer/workshop.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace skua::transfer {

Result<> Workshop::open_pool() {
  if (pool != nullptr) return {};
  const auto opened = source.open();
  SKUA_TRY(opened);
  const std::size_t size = (*opened)->size();
  const std::size_t own = source.shared ? size : std::bit_floor(size / 2);
  own_room.emplace(0, own);
  service_room.emplace(own, size - own);
  if (source.largest_fragment == 0) source.largest_fragment = std::bit_floor(own / 8);
  source.largest_fragment = std::min(source.largest_fragment, kMaxFragment);
  pool = *opened;
  return {};
}

Fragment& Workshop::new_fragment(Link& link, bool sends, std::uintptr_t address, std::size_t length) {
  const std::size_t made = fragments.all().size();
  Fragment& fragment = fragments.take();
  if (fragments.all().size() != made) fragment.index = made;
  fragment.link = &link;
  fragment.sends = sends;
  fragment.address = address;
  fragment.length = length;
  fragment.status = UCS_OK;
  return fragment;
}

void Workshop::recycle(Fragment& fragment) {
  fragment.step = Fragment::Step::idle;
  fragment.link = nullptr;
  fragment.pool = nullptr;
  fragment.transfer = nullptr;
  fragment.is_request = false;
  fragment.binding.reset();
  fragment.cause.clear();
  fragments.give_back(fragment);
}

void Workshop::start_copy(Fragment& fragment, const md::Allocation& allocation) {
  fragment.step = fragment.sends ? Fragment::Step::filling : Fragment::Step::emptying;
  copier.add(fragment, allocation, fragment.sends ? md::Direction::to_host : md::Direction::to_device,
             *fragment.pool, fragment.offset, fragment.address, fragment.length);
}

void Workshop::copy_on_host(const Fragment& fragment) {
  void* buffer = reinterpret_cast<void*>(fragment.address);
  void* staged = fragment.pool->at(fragment.offset);
  std::memcpy(fragment.sends ? staged : buffer, fragment.sends ? buffer : staged, fragment.length);
}

void Workshop::schedule(Link& link) {
  if (link.scheduled_) return;
  scheduled.push_back(&link);
  link.scheduled_ = true;
}

void Workshop::enqueue(Fragment& fragment, Fragment::Step step) {
  fragment.step = step;
  fragment.link->outbox_.push(fragment);
  schedule(*fragment.link);
}

void Workshop::complain(Link& link, const Error& error) {
  // A wrong key, range or right is a mistake in a put or get, and nothing waits for those at the target.
  if (error.status == UCS_ERR_INVALID_ADDR || error.status == UCS_ERR_REJECTED) return;
  link.complaint_ = error;
  send_complaint(link);
  if (link.complaint_) schedule(link);
}

void Workshop::send_complaint(Link& link) {
  const Error& error = *link.complaint_;
  if (link.send_message({.kind = Message::Kind::complaint, .status = error.status, .cause = error.message})) {
    link.complaint_.reset();
  }
}

}  // namespace skua::transfer
