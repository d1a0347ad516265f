#pragma once

#include "md/registry/binding.h"

namespace skua::md {

// UCX's cuda_cpy describes one VMM chunk at a time. So a buffer that spans two misses UCP's memory-type cache
// at each send, and costs over 100 us of driver queries. This enters the mapped chunks around `buffer`, as
// far as `limits` go, as one allocation.
void join_chunks_in_cache(Range buffer, Range limits);

}  // namespace skua::md
