#pragma once

// libskua's way to the loader, which is opened only when there is a UCX to load skua into.
extern "C" {

// Loads the plugins into each UCX that the process has, and into each that it opens later.
void skua_preload_start();

// As skua_loader_find_api.
void* skua_preload_find_api(const char* name);
}
