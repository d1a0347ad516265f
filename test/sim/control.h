#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

// Steers the simulated drivers and the verbs interposer from inside a test. Nothing needs linking.
namespace skua::sim {

// Each starts from the environment variable SKUA_SIM_<NAME>. Change one while no other thread is in a
// driver. A set of GPUs is a bit mask here, and "0,1" or "all" in the environment.
struct Settings {
  int cuda_gpus = 2;  // with 0, the driver loads and finds no GPU
  int rocm_gpus = 2;
  int cuda_version = 13000;
  std::uint32_t no_gdr = 0;     // GPUs that no NIC can reach
  std::uint32_t no_dmabuf = 0;  // GPUs that export no dma-buf
  int delay_us = 50;            // an asynchronous copy starts after a half to the whole of this
  int seed = 1;                 // of those delays, and of the order of copies

  std::uint32_t no_peer_access = 0;  // GPUs that reach no other's memory, by their place in the host
  bool no_import = false;            // the driver refuses other processes' memory
  std::size_t gpu_bytes = 0;         // how much GPU memory a process can have; 0 is 16 GiB
  int slice_us = 0;                  // kernels and copies within a GPU start so much later

  bool nic_dmabuf = true;     // the NIC imports dma-bufs
  bool peermem = false;       // a peer-memory client is loaded
  std::size_t bar_bytes = 0;  // how much of one GPU's memory a process can register; 0 is no limit
  bool drop_writes = false;   // the NIC works on a copy of GPU memory, taken at registration
  bool acs = false;           // GPU memory registers, and each access to it completes with an error
};

class Control {
 public:
  virtual Settings& settings() = 0;

  // Replaces the rules for failing calls (at first SKUA_SIM_FAIL): PATTERN[:NTH[+]][=CODE],...
  //   "cuMemAlloc"         every call, by its name without _v2
  //   "ibv_reg_mr:2+=14"   the second call and all later ones, with EFAULT
  //   "hsa_*:7", "*:7"     the seventh of the calls that match
  //   "async:3"            the third asynchronous copy, once it runs; "*" does not match it
  //   "cuInit=hang"        never returns; "=crash" raises SIGSEGV
  // A call that releases something still does so, and then reports the error.
  virtual void fail(const char* rules) = 0;
  virtual std::uint64_t failures() = 0;  // since fail()

  // Verbs' posts and polls are counted only after a first call of fail(), even with "".
  virtual std::uint64_t calls(const char* pattern) = 0;

  // Objects whose kind matches: allocation, pinned, dmabuf, context, stream, event, pool, reservation,
  // handle, import, module, signal, callback, ibv_context, ibv_pd, ibv_mr, ibv_cq, ibv_qp, ibv_srq, ibv_ah,
  // ibv_channel.
  virtual long live(const char* pattern = "*") = 0;
  virtual const char* describe_live() = 0;  // "pinned=1 stream=2", valid until the next call

  // Changes Settings::delay_us while other threads may be in a driver, and gives the old value.
  virtual int exchange_delay(int delay_us) = 0;

  // While held, asynchronous work runs only for a call that blocks on it.
  virtual void hold_copies(bool hold) = 0;

  // While a kernel of the application runs in the default stream, the CUDA calls that wait for kernels on a
  // real GPU block. Those that free, unpin or load hold up the other threads' copies and launches meanwhile.
  virtual void run_kernel(bool running) = 0;

 protected:
  ~Control() = default;
};

// Null unless the program runs under `contrib/with-build --sim` or `--vm`.
inline Control* control() {
  void* library = dlopen("libskuasim.so", RTLD_NOW | RTLD_NODELETE);
  if (library == nullptr) return nullptr;
  return reinterpret_cast<Control* (*)()>(dlsym(library, "skua_sim_control"))();
}

}  // namespace skua::sim
