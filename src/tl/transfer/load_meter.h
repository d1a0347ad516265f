#pragma once

#include <array>
#include <cstddef>

#include "tl/transfer/choose_path.h"

namespace skua::transfer {

// Follows an initiator's bursts of transfers, to tell choose_path() what the next one will meet.
class LoadMeter {
 public:
  void admit(std::size_t length) {
    current_.bytes += length;
    if (++current_.transfers > peaks_.front().transfers) peaks_.front() = current_;
  }
  void complete(std::size_t length) {
    current_.bytes -= length;
    if (--current_.transfers == 0) peaks_ = {Burst{}, peaks_.front()};
  }
  bool is_idle() const { return current_.transfers == 0; }

  // The first and last transfers of a burst go the way of the others: two paths are slower than either.
  Load load_for(std::size_t length) const {
    Burst burst = current_;
    for (const Burst& peak : peaks_) {
      if (peak.transfers > burst.transfers && peak.bytes == peak.transfers * length) burst = peak;
    }
    return {burst.bytes, burst.transfers};
  }

 private:
  struct Burst {
    std::size_t bytes;
    std::size_t transfers;
  };

  Burst current_{};
  std::array<Burst, 2> peaks_{};  // of this burst and of the last
};

}  // namespace skua::transfer
