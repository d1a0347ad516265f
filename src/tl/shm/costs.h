#pragma once

#include "base/ucx/interface.h"

// What skua_shm tells UCP about its speed. Lanes are chosen from the advertised figures, and protocols and
// their thresholds from the costs.
namespace skua::shm {

void advertise_costs(bool chosen, uct_iface_attr_t& attributes);
ucx::Costs costs_of(const ucx::CostQuestion& question);

}  // namespace skua::shm
