#include "md/gpu/shared_pins.h"

namespace skua::md {

class SharedPins::Share : public PinnedRange {
 public:
  Share(SharedPins& pins, Table::iterator entry) : pins_(pins), entry_(entry) {
    gpu_address = entry->second.range->gpu_address;
    ++entry->second.users;
  }
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;

  ~Share() override {
    if (pins_.process_.inherited()) return;
    const std::lock_guard lock(pins_.mutex_);
    if (--entry_->second.users == 0) pins_.table_.erase(entry_);
  }

 private:
  SharedPins& pins_;
  Table::iterator entry_;
};

SharedPins::Pin SharedPins::share(void* host, std::size_t length, const std::function<Pin()>& make) {
  const std::lock_guard lock(mutex_);
  auto entry = table_.find({host, length});
  if (entry == table_.end()) {
    auto range = make();
    SKUA_TRY(range);
    entry = table_.emplace(std::pair(host, length), Entry{std::move(*range)}).first;
  }
  return std::unique_ptr<PinnedRange>(std::make_unique<Share>(*this, entry));
}

}  // namespace skua::md
