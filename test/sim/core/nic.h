#pragma once

#include <infiniband/verbs.h>

#include <atomic>

// What the verbs interposer asks of the simulation. The interposer is loaded into every process of the
// virtual machine, so it is small and opens the rest on first use.
namespace skua::sim {

class Nic {
 public:
  using Register = ibv_mr* (*)(ibv_pd*, void*, std::size_t, std::uint64_t, unsigned);

  virtual int injected_error(const char* function, int usual_error) = 0;
  virtual const std::atomic<bool>& faults_were_set() = 0;
  virtual void count_live(const char* kind, long change) = 0;

  // These set errno and return null, as verbs do. `real` is ibv_reg_mr_iova2.
  virtual ibv_mr* register_address(Register real, ibv_pd* pd, void* address, std::size_t length,
                                   std::uint64_t iova, unsigned access) = 0;
  virtual ibv_mr* register_dmabuf(Register real, ibv_pd* pd, std::uint64_t offset, std::size_t length,
                                  std::uint64_t iova, int fd, unsigned access, bool data_direct) = 0;
  virtual int deregister(int (*real)(ibv_mr*), ibv_mr* mr) = 0;

 protected:
  ~Nic() = default;
};

extern "C" Nic* skua_sim_nic();

}  // namespace skua::sim
