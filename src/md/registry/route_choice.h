#pragma once

#include <functional>

#include "base/settings.h"
#include "md/registry/binding.h"

namespace skua::md {

// Gives `binding` the first allowed route that works, with the reasons why no better one did. `nic` is
// null for a wire that always stages. `make_room` frees idle registrations, and says whether there were any.
void choose_route(Binding& binding, const Settings& settings, Nic* nic,
                  const std::function<bool()>& make_room);

}  // namespace skua::md
