#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// Every vendor that skua knows, whether or not its plugin is built or loaded. Nothing else lists vendors.
namespace skua::md {

struct RouteRules;

std::span<const RouteRules* const> vendor_table();

// A bit for each of their UCS memory types.
std::uint64_t gpu_memory_types();

// All of skua's plugins, the vendors' first: NAME of libuct_skuaNAME.so.0.
std::vector<std::string> plugin_names();

}  // namespace skua::md
