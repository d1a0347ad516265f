#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/result.h"
#include "md/gpu/runtime.h"

// What skua_info tries, with the very code and settings of skua_rc. It finds these in that plugin at run
// time, so that the absence of libibverbs is a finding too.
namespace skua::verbs {

// One NIC, which moves bytes between host memory and a registered GPU buffer by RDMA to itself.
class Loopback {
 public:
  virtual ~Loopback() = default;

  virtual std::optional<bool> imports_dmabuf() const = 0;

  // `dmabuf` is null for the peer-memory route.
  virtual Result<> register_gpu(const md::Allocation& gpu, void* address, std::size_t length,
                                const md::Dmabuf* dmabuf) = 0;

  // Sets up a queue pair, and a host buffer of `length` bytes that transfers go through.
  virtual Result<std::span<std::byte>> connect(unsigned port, std::size_t length) = 0;

  // Between the host buffer and the GPU buffer at `offset`. Both wait for the completion.
  virtual Result<> write(std::size_t offset) = 0;
  virtual Result<> read(std::size_t offset) = 0;
};

struct Probe {
  Result<std::vector<std::string>> (*names)();
  Result<std::unique_ptr<Loopback>> (*open)(const std::string& nic);
};

extern "C" const Probe* skua_verbs_probe();

}  // namespace skua::verbs
