#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/host/machine.h"
#include "base/result.h"
#include "tools/info/answers.h"

// libibverbs is opened at run time, so that its absence is a finding too.
namespace skua::info {

VerbsAnswer ask_verbs();

// One NIC, which moves bytes between host memory and a registered GPU buffer by RDMA to itself.
class Loopback {
 public:
  static Result<std::unique_ptr<Loopback>> open(const std::string& nic);
  virtual ~Loopback() = default;

  // `dmabuf` is null for the peer-memory route.
  virtual Result<> register_gpu(void* address, std::size_t length, const md::Dmabuf* dmabuf) = 0;

  // Sets up a queue pair, and a host buffer of `length` bytes that transfers go through.
  virtual Result<std::span<std::byte>> connect(const host::Port& port, std::size_t length) = 0;

  // Between the host buffer and the GPU buffer at `offset`. Waits for the completion.
  virtual Result<> transfer(md::Direction direction, std::size_t offset) = 0;
};

}  // namespace skua::info
