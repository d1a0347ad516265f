#pragma once

#include <sys/types.h>

#include "sim/core/memory.h"

// Device pages in other processes. An importer maps the owner's memory file and holds a lock on its part of
// it, so that the owner neither clears nor reuses pages that are still mapped elsewhere.
namespace skua::sim {

// Names pages to any process that can open the owner's /proc/PID/fd, until the owner frees them.
struct PagesName {
  pid_t process;
  int file;
  std::uint64_t file_offset;
  std::uint64_t length;
  std::uint64_t serial;
};

PagesName name_pages(Pages& pages);
// Null for a stale or made-up name.
std::shared_ptr<Pages> import_pages(const PagesName& name);

// A descriptor that keeps the pages alive and carries a `tag` below 256, or -1.
int export_pages(Pages& pages, int tag);
std::shared_ptr<Pages> import_pages(int descriptor, int& tag);

// For the owner, as it frees exported pages.
void withdraw_name(const Pages& pages);
bool is_imported(int file, std::size_t file_offset, std::size_t length);

}  // namespace skua::sim
