#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/host/kernel.h"
#include "base/host/machine.h"
#include "base/settings.h"
#include "md/route/decision.h"
#include "tools/info/answers.h"
#include "tools/info/ucx_list.h"

namespace skua::info {

struct NicPort {
  std::string name;  // "mlx5_0:1"
  host::Nic nic;
  host::Port port;
};

// Why a job would do without a GPU, and use the host's others.
enum class LeftOut : std::uint8_t {
  hidden,        // its driver shows this process other GPUs only
  other_driver,  // such as nouveau or vfio-pci
  display,       // a display adapter whose runtime is absent
};
const char* name_of(LeftOut why);

// A GPU that sysfs shows, or its driver, or both.
struct GpuEntry {
  std::string vendor;
  md::Device device;
  std::optional<int> index;  // among its driver's devices
  std::optional<LeftOut> left_out{};
};

// All that is known of a host, before any judgement.
struct Survey {
  Settings settings;
  host::Kernel kernel;
  host::Machine machine;
  std::vector<NicPort> ports;
  host::Limits limits;
  std::optional<md::Reason> config_problem;
  std::vector<host::Source> sources;
  Answers answers;

  // What a trial has used is there, whatever the files and the drivers say.
  void apply_trials();

  std::vector<GpuEntry> all_gpus() const;
  std::vector<GpuEntry> gpus() const;  // but those that are left out
  const DriverAnswer* driver(const std::string& vendor) const;
  const NicAnswer* nic_answer(const std::string& name) const;

  // One of UCX's settings; "all" where UCX was not asked.
  UcxList ucx_list(const char* setting, std::string UcxAnswer::*text, UcxList::Kind kind) const;

  // `port` may be null.
  md::Pairing pairing(const GpuEntry& gpu, const NicPort* port) const;

  // The trial of a route, if there was one.
  const Trial* trial(const GpuEntry& gpu, const std::string& nic, Route route) const;
  std::vector<const Trial*> staging_trials(const GpuEntry& gpu) const;
};

// Reads the host's files.
Survey survey_files(host::Root& root, const Settings& settings);

}  // namespace skua::info
