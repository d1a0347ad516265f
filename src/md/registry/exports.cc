#include "md/registry/exports.h"

#include "md/gpu/vendors.h"

namespace skua::md {

std::uint32_t Exports::Slots::take() {
  if (free_.empty()) return used_ < Directory::kSlots ? used_++ : 0;
  const std::uint32_t slot = free_.back();
  free_.pop_back();
  return slot;
}

void Exports::Slots::give_back(std::size_t slot) {
  if (slot != 0) free_.push_back(slot);
}

std::uint64_t Exports::add_key(const Binding& binding) {
  const std::uint32_t slot = keys_.take();
  const std::uint64_t token = Directory::make_token(slot);
  if (slot == 0) return token;

  Directory::Key& key = directory_->key(token);
  const Allocation& allocation = binding.access.allocation;
  key.range = binding.range;
  key.rights = binding.access.rights;
  key.shareable = allocation.shareable;
  if (binding.is_gpu()) {
    drop_regions(binding.range, true);
    key.device = allocation.runtime->devices()[allocation.device].id;
    key.vendor = vendor_of(*allocation.runtime).device_type;
  }
  key.leases.open(Directory::generation_of(token));
  if (!binding.is_gpu()) key.leases.close();
  return token;
}

bool Exports::has_region(const Allocation& allocation) const {
  const auto known = regions_.find(allocation.base + allocation.length);
  return known != regions_.end() && known->second.allocation.id == allocation.id;
}

Result<Directory::Region> Exports::add_region(const Allocation& allocation) {
  const Range range{allocation.base, allocation.base + allocation.length};
  if (has_region(allocation)) return regions_.at(range.end).region;
  drop_regions(range, false);
  const std::uint32_t slot = region_slots_.take();
  if (slot == 0) return fail(UCS_ERR_EXCEEDS_LIMIT, "it shares {} allocations already", regions_.size());
  const Directory::Region region{slot, directory_->generation_at(slot).load()};
  regions_.emplace(range.end, Exported{allocation, region});
  return region;
}

bool Exports::drop_regions(Range range, bool only_freed) {
  const std::size_t before = regions_.size();
  for (auto entry = regions_.upper_bound(range.begin);
       entry != regions_.end() && entry->second.allocation.base < range.end;) {
    const auto& [allocation, region] = entry->second;
    if (only_freed &&
        allocation.runtime->allocation_id(reinterpret_cast<const void*>(allocation.base)) == allocation.id) {
      ++entry;
      continue;
    }
    ++directory_->generation_at(region.slot);
    region_slots_.give_back(region.slot);
    entry = regions_.erase(entry);
  }
  return regions_.size() != before;
}

}  // namespace skua::md
