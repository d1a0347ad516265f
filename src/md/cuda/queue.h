#pragma once

#include <cstddef>
#include <memory>

#include "md/cuda/driver.h"
#include "md/runtime.h"

namespace skua::md::cuda {

// How a queue copies. The driver sends a small host-to-device copy through the compute engine, where it waits
// for a time slice (about 150 us) whenever another process uses the GPU. Stream writes and copies of two rows
// go around that.
struct Strategy {
  std::size_t max_word_bytes = 64;                          // up to here, aligned copies become stream writes
  std::size_t max_row_bytes = (std::size_t{32} << 10) - 1;  // up to here, others become two rows,
  std::size_t max_row_copies = 4;                           // unless a batch has more of them than this
  bool batch_call = true;                                   // the rest share one call
  bool flag = true;  // completion is a stream write to pinned memory, not an event
};

// With Direction::to_device, and neither words nor rows, the source may be GPU memory as well.
Result<std::unique_ptr<CopyQueue>> create_queue(const Driver& driver, Context context, Direction direction,
                                                Strategy strategy);

}  // namespace skua::md::cuda
