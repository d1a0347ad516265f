#pragma once

#include <string>

#include "base/ucx/plugin.h"

// A plugin cannot read the transport list of a UCP context, which may come from ucp_config_modify(). So UCP
// is shown a transport that carries nothing, skua_auto, before the wires. It keeps that domain open if the
// list is "all" or begins with "^", and closes it at once if the list names its transports.
namespace skua::wire {

extern const ucx::Plugin kMarker;

// Whether this thread has opened the marker since it last asked about this domain, and left it open.
bool follows_open_marker(const std::string& domain_name);

}  // namespace skua::wire
