#pragma once

#include <cstdio>
#include <cstdlib>

// An abort makes libFuzzer save the input.
#define SKUA_REQUIRE(condition) \
  ((condition)                  \
       ? void()                 \
       : (std::fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), std::abort()))
