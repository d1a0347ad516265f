#pragma once

#include <string>

#include "base/result.h"
#include "base/ucx/instance.h"

// Loads skua into a UCX, once for each UCX in the process. The plugins lie beside this library.
namespace skua::loader {

// Loads the plugin `name` ("rc") as UCX would on finding `module`, its libuct_skuaNAME file.
Result<> load_module(const std::string& module, const std::string& name, const ucx::Instance& ucx);

}  // namespace skua::loader

// These log their failures, once each, through the UCX concerned. `caller` is an address in a library or
// program that is linked to that UCX.
extern "C" {
void skua_loader_load_one(const char* name, const void* caller) noexcept;

// With no `caller`, into each UCX that is loaded.
void skua_loader_load_all(const void* caller) noexcept;

// The function `name` of the C interface, for the first UCX that has all the plugins; null if none has.
// A process without UCX gets the one that skua was linked with.
void* skua_loader_find_api(const char* name) noexcept;
}
