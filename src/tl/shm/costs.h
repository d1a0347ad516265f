#pragma once

#include "base/settings.h"
#include "tl/wire/role.h"

// What skua_shm tells UCP about its speed. Lanes are chosen from the advertised figures, and protocols and
// their thresholds from the costs.
namespace skua::shm {

void advertise_costs(const wire::Offer& offer, const Settings& settings, uct_iface_attr_t& attributes);
ucx::Costs costs_of(const wire::Offer& offer, const Settings& settings, const ucx::CostQuestion& question);

}  // namespace skua::shm
