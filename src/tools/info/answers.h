#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/host/kernel.h"
#include "base/route.h"
#include "md/gpu/runtime.h"

// What only the host itself can tell: the answers of UCX, of the drivers and of trials. A snapshot saves
// them.
namespace skua::info {

struct PluginAnswer {
  std::string name;          // "cuda", of libuct_skuacuda.so.0
  std::string path;          // empty where there is no such file
  std::string error;         // of loading it
  bool on_ucx_path = false;  // UCX finds it without help
};

struct UcxAnswer {
  std::string version;
  std::string version_error;
  std::string transports = "all";  // UCX_TLS
  std::string net_devices = "all";
  std::string shm_devices = "all";
  std::string acc_devices = "all";
  std::string modules = "all";
  std::vector<PluginAnswer> plugins;
};

// Earlier versions of UCX load only the modules that they were built with.
inline bool searches_folders(const std::string& ucx_version) {
  return host::parse_version(ucx_version) >= host::Version{1, 22, 0};
}

inline const char* state_of(const UcxAnswer& ucx, const PluginAnswer& plugin) {
  if (plugin.path.empty()) return "absent";
  if (!plugin.error.empty()) return "failed";
  return ucx.version_error.empty() ? "loaded" : "off";
}

struct PeerAccess {
  int device = 0;  // both index the driver's devices
  int peer = 0;
  std::string error;  // why the first cannot map memory of the second
};

struct DriverAnswer {
  std::string vendor;
  std::string version;
  std::string error;  // why it shows no GPU
  std::vector<md::Device> devices;
  std::vector<PeerAccess> peer_access{};
};

struct NicAnswer {
  std::string name;
  std::string error;  // of opening it
  std::optional<bool> imports_dmabuf;
};

struct VerbsAnswer {
  std::string error;
  std::vector<NicAnswer> nics;
};

// One attempt at a route.
struct Trial {
  enum class Outcome : std::uint8_t {
    running,
    undecided,  // it failed for a cause that says nothing of the route
    refused,
    registered,
    verified,
    fault,  // the NIC reported an error, or the bytes were wrong
    left_vram,
    died,
  };

  std::string vendor;
  int device = 0;   // index into the driver's devices
  std::string nic;  // "mlx5_0:1"; empty for shared memory
  Route route = Route::staged;
  Outcome outcome = Outcome::running;
  std::string detail{};
  int system_error = 0;
  bool placement_checked = false;  // the buffer is known to have stayed in GPU memory
  double gb_per_s = 0;
};

// One between two processes, with a buffer on each of two GPUs.
struct IntraNodeTrial : Trial {
  std::string peer_vendor;
  int peer_device = 0;
  bool by_descriptor = false;  // the buffers are VMM memory with a POSIX descriptor

  auto subject() const { return std::tie(vendor, device, peer_vendor, peer_device, route, by_descriptor); }
};

struct Answers {
  std::optional<UcxAnswer> ucx;
  std::vector<DriverAnswer> drivers;
  std::optional<VerbsAnswer> verbs;
  std::vector<std::string> denied_calls;
  std::vector<Trial> trials;
  std::vector<IntraNodeTrial> intra_node_trials;
  std::vector<std::string> accidents;  // hangs and crashes outside trials
};

}  // namespace skua::info
