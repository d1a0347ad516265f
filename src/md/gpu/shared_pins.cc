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
    std::unique_lock lock(pins_.mutex_);
    if (--entry_->second.users != 0) return;
    // Unpinning may wait for kernels, and other ranges must not wait with it.
    std::unique_ptr<PinnedRange> range = std::move(entry_->second.range);
    lock.unlock();
    range.reset();
    lock.lock();
    pins_.table_.erase(entry_);
  }

 private:
  SharedPins& pins_;
  Table::iterator entry_;
};

SharedPins::Pin SharedPins::share(void* host, std::size_t length, const std::function<Pin()>& make,
                                  const std::function<bool()>& holds) {
  const std::lock_guard lock(mutex_);
  auto entry = table_.find({host, length});
  if (entry != table_.end() && entry->second.range == nullptr)
    return fail(UCS_ERR_BUSY, "another thread is unpinning this host memory");
  if (entry == table_.end() || (holds && !holds())) {
    auto range = make();
    SKUA_TRY(range);
    entry = table_.try_emplace({host, length}).first;
    entry->second.range = std::move(*range);
  }
  return std::unique_ptr<PinnedRange>(std::make_unique<Share>(*this, entry));
}

}  // namespace skua::md
