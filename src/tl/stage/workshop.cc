#include "tl/stage/workshop.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace skua::stage {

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

}  // namespace skua::stage
