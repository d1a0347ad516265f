#pragma once

#include <dlfcn.h>
#include <hsa/hsa_ext_amd.h>

// A function of the real runtime, which the tests do not link.
#define HSA(function) \
  reinterpret_cast<decltype(&(function))>(dlsym(dlopen("libhsa-runtime64.so.1", RTLD_NOW), #function))
