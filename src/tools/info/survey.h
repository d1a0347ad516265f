#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/host/kernel.h"
#include "base/host/machine.h"
#include "base/settings.h"
#include "md/route/decision.h"
#include "tools/info/answers.h"

namespace skua::info {

struct NicPort {
  std::string name;  // "mlx5_0:1"
  host::Nic nic;
  host::Port port;
};

// A GPU that sysfs shows, or its driver, or both.
struct GpuEntry {
  std::string vendor;
  md::Device device;
  std::optional<int> index;  // among its driver's devices
  bool hidden = false;       // the driver shows this process other GPUs, and not this one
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

  std::vector<GpuEntry> gpus() const;
  const DriverAnswer* driver(const std::string& vendor) const;
  const NicAnswer* nic_answer(const std::string& name) const;

  // `port` may be null.
  md::Pairing pairing(const GpuEntry& gpu, const NicPort* port) const;

  // The trial of a route, if there was one.
  const Trial* trial(const GpuEntry& gpu, const std::string& nic, Route route) const;
  std::vector<const Trial*> staging_trials(const GpuEntry& gpu) const;
};

// Reads the host's files.
Survey survey_files(host::Root& root, const Settings& settings);

}  // namespace skua::info
