#pragma once

// The way of libskua and of the modules to the loader. That is opened only when there is a UCX to load skua
// into, and through which to say why it cannot be.
extern "C" {

// Loads the plugins into each UCX that the process has, and into each that it opens later.
void skua_preload_start();

// As their namesakes in loader.h.
void skua_preload_load_one(const char* name, const void* caller);
void* skua_preload_find_api(const char* name);
}
