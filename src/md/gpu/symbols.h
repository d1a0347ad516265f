#pragma once

#include "base/library.h"

// Each driver is a struct of function pointers, made from one list of names by these macros. A vendor's
// header may rename a function to its current version, so names are expanded before they are quoted.
#define SKUA_QUOTE_SYMBOL(name) #name
#define SKUA_SYMBOL_NAME(name) SKUA_QUOTE_SYMBOL(name)

#define SKUA_DECLARE_SYMBOL(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)

// For a member function that has `library` at hand. `missing` takes the name of an absent function.
#define SKUA_FIND_OPTIONAL_SYMBOL(name) library.find(SKUA_SYMBOL_NAME(name), name);
#define SKUA_FIND_REQUIRED_SYMBOL(name) \
  missing = library.find(SKUA_SYMBOL_NAME(name), name) ? missing : #name;

// Calls a driver's function, for a Result that names it.
#define SKUA_DRIVER_CALL(driver, name, ...) (driver).check(#name, (driver).name(__VA_ARGS__))
