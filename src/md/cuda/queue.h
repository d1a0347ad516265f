#pragma once

#include <cstddef>
#include <memory>

#include "md/cuda/resources.h"
#include "md/gpu/runtime.h"

namespace skua::md::cuda {

// How a queue copies. The driver sends a host-to-device copy of up to 24 KiB through the compute engine,
// where it waits for a time slice whenever another process uses the GPU. Stream writes and copies of two rows
// go around that. test/gpu/copy_strategies.cc compares the choices.
struct Strategy {
  std::size_t max_word_bytes = 32;                    // up to here, aligned copies become stream writes
  std::size_t max_row_bytes = std::size_t{24} << 10;  // up to here, others may become two rows
  std::size_t max_row_copies = 4;                     // more of them in a batch are cheaper in one call
  bool always_rows = false;                           // and not only after a plain copy has stalled
  std::size_t max_watched_bytes = 64;  // up to here, a lone copy to the host is seen by its bytes
  bool batch_call = true;              // plain copies share one call
  bool flag = true;                    // a batch ends in a stream write to pinned memory, not in an event,
  std::size_t most_flag_bytes = std::size_t{256}
                                << 10;  // unless it is in a burst, or so long that more follows
  bool shares_fences = false;  // with other processes; while they are slow, a burst has no stream writes
  bool kernel = true;          // many small copies share one launch
};

// Between the host and a GPU.
Result<std::unique_ptr<CopyQueue>> create_queue(const std::shared_ptr<Resources>& resources,
                                                Direction direction, Strategy strategy);
// The same, by the driver's calls alone.
Result<std::unique_ptr<CopyQueue>> create_engine_queue(const std::shared_ptr<Resources>& resources,
                                                       Direction direction, Strategy strategy);

// `resources` are those of the destination.
Result<std::unique_ptr<CopyQueue>> create_device_queue(const std::shared_ptr<Resources>& resources,
                                                       const Allocation& destination,
                                                       const Allocation& source);

}  // namespace skua::md::cuda
