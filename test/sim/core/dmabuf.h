#pragma once

#include <fcntl.h>

#include "sim/core/memory.h"

namespace skua::sim {

// A udmabuf of whole pages of device memory; where the kernel has none, a stand-in of the same size.
// It keeps the memory alive until its last descriptor is closed. Returns -1 on failure.
int export_dmabuf(const Extents& extents, bool over_pcie = false);
bool is_over_pcie(int fd);

// Null unless `fd` refers to an export of this process.
const Extents* find_dmabuf(int fd);

// The stand-in for /dev/kfd exports memory files with these seals. Empty for any other descriptor.
constexpr int kDmabufSeals = F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW;
Extents map_kfd_dmabuf(int fd);

// Applications close dma-bufs with close(), which a driver does not see.
void forget_closed_dmabufs();

}  // namespace skua::sim
