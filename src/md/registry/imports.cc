#include "md/registry/imports.h"

#include <algorithm>

#include "base/background.h"

namespace skua::md {
namespace {

void unmap(Import& import) {
  if (import.mapping != nullptr) background::dispose(std::move(import.mapping));
}

}  // namespace

Import* Imports::find(const Directory& owner, const Allocation& user, std::uintptr_t remote) {
  const auto entry = live_.upper_bound({&owner, user.runtime, user.context, remote});
  if (entry == live_.end()) return nullptr;
  Import& import = *entry->second;
  if (entry->first != Place{&owner, user.runtime, user.context, import.range.end} ||
      remote < import.range.begin) {
    return nullptr;
  }
  if (!import.is_live()) return retire(entry), nullptr;
  import.last_used = ++uses_;
  return &import;
}

Result<Import*> Imports::add(const Directory& owner, const Allocation& user, const Export& exported) {
  make_room(owner, user, exported.range);
  auto mapping = user.runtime->import_memory(user, exported.handle, exported.range.length());
  if (!mapping && mapping.error().status == UCS_ERR_BUSY) return sweep(), mapping.error();
  auto import = std::make_unique<Import>();
  import->owner = &owner;
  import->range = exported.range;
  import->region = exported.region;
  if (mapping) {
    import->mapping = std::move(*mapping);
  } else {
    import->refusal = mapping.error();
  }
  return &insert(user, std::move(import));
}

Import& Imports::add_own(const Directory& owner, const Allocation& user, const OwnExport& exported) {
  const Allocation& allocation = exported.allocation;
  auto import = std::make_unique<Import>();
  import->owner = &owner;
  import->range = {allocation.base, allocation.base + allocation.length};
  import->own = exported;
  make_room(owner, user, import->range);
  return insert(user, std::move(import));
}

void Imports::make_room(const Directory& owner, const Allocation& user, Range range) {
  auto entry = live_.upper_bound({&owner, user.runtime, user.context, range.begin});
  const auto others = live_.upper_bound({&owner, user.runtime, user.context, UINTPTR_MAX});
  while (entry != others && entry->second->range.begin < range.end) entry = retire(entry);
  if (!live_.empty() && live_.size() >= limit_) {
    retire(std::ranges::min_element(live_, {}, [](const auto& known) { return known.second->last_used; }));
  }
}

Import& Imports::insert(const Allocation& user, std::unique_ptr<Import> import) {
  import->last_used = ++uses_;
  const Place place{import->owner, user.runtime, user.context, import->range.end};
  return *(live_[place] = std::move(import));
}

Imports::Table::iterator Imports::retire(Table::iterator entry) {
  if (entry->second->users == 0) {
    unmap(*entry->second);
  } else {
    retired_.push_back(std::move(entry->second));
  }
  return live_.erase(entry);
}

void Imports::sweep(const Directory* departed) {
  for (auto entry = live_.begin(); entry != live_.end();) {
    const Import& import = *entry->second;
    entry = import.owner == departed || !import.is_live() ? retire(entry) : std::next(entry);
  }
  std::erase_if(retired_, [](const auto& import) { return import->users == 0 && (unmap(*import), true); });
}

}  // namespace skua::md
