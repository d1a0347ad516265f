#pragma once

#include "base/ucx/plugin.h"

namespace skua::tl::copy {

// The domain skua_peers, whose transport is named "self" so that UCP shows it that entry of each peer's
// address, for the PeerCensus. It carries nothing and is in no address. It exists only beside a GPU that
// stock UCX commonly lacks support for, and must be loaded before the copy transports.
extern const ucx::Plugin kCensusPlugin;

}  // namespace skua::tl::copy
