#pragma once

namespace skua::api {

// Whether every plugin beside this library was loaded, into a UCX that fits.
bool plugins_loaded();

}  // namespace skua::api
