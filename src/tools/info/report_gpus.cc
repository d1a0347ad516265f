#include <fmt/ranges.h>

#include <algorithm>

#include "tools/info/report.h"

namespace skua::info {
namespace {

using md::Reason;

Reason explain_absence(const Survey& survey) {
  const auto pci = std::ranges::find(survey.sources, host::kPciDevices, &host::Source::path);
  if (survey.answers.drivers.empty() && pci != survey.sources.end() &&
      pci->outcome != host::Source::Outcome::read) {
    return md::cannot("no-gpu", fmt::format("no GPU can be seen: {} is missing or unreadable", pci->path),
                      "give --root the folder that holds sys/; containers: mount /sys");
  }
  std::string text = "no GPU found";
  for (const DriverAnswer& driver : survey.answers.drivers)
    text += fmt::format("; {}: {}", driver.vendor, driver.error);
  std::string fix = "none if the node has no GPU";
  for (const md::RouteRules* vendor : md::vendor_table())
    fix += fmt::format("; containers, {}: {}", vendor->maker, vendor->container_flags);
  return md::cannot("no-gpu", text, fix);
}

// A GPU that jobs will use, or that is all the host has.
std::optional<Reason> judge_needed(const Survey& survey, const GpuEntry& gpu) {
  const md::Pairing pairing = survey.pairing(gpu, nullptr);
  auto unfit = md::judge_gpu(pairing);
  const DriverAnswer* driver = survey.driver(gpu.vendor);
  if (driver != nullptr && !driver->error.empty() && !unfit) {
    return md::cannot("gpu-runtime-failed",
                      fmt::format("sysfs shows an {} GPU that this process cannot use: {}",
                                  pairing.rules.maker, driver->error),
                      pairing.rules.runtime_fix);
  }
  // With no pair to carry it, this is still worth knowing before buying a NIC.
  return survey.ports.empty() ? unfit : std::nullopt;
}

Reason explain_left_out(const Survey& survey, const std::vector<GpuEntry>& gpus, const GpuEntry& gpu) {
  const md::Pairing pairing = survey.pairing(gpu, nullptr);
  const std::string& address = gpu.device.pci_address;
  if (gpu.left_out == LeftOut::other_driver) {
    const std::string& driver = pairing.gpu.place.driver;
    return md::chosen(
        "gpu-wrong-driver",
        fmt::format("{} is left out, as it is bound to {}, not to {}", address,
                    driver.empty() ? "no driver" : driver, pairing.rules.family.module),
        fmt::format("none if it serves a screen or a virtual machine; sudo driverctl set-override {} {}",
                    address, pairing.rules.family.module));
  }
  if (gpu.left_out == LeftOut::display) {
    return md::chosen("gpu-display-only",
                      fmt::format("{} is left out, as it is an {} display adapter that no runtime offers to "
                                  "this process",
                                  address, pairing.rules.maker),
                      "none if it only drives a screen");
  }
  std::vector<std::string> hidden;
  for (const GpuEntry& other : gpus) {
    if (other.vendor == gpu.vendor && other.left_out == LeftOut::hidden)
      hidden.push_back(other.device.pci_address);
  }
  return md::chosen(
      "gpu-hidden",
      fmt::format("left out, as the driver hides them from this process: {}", fmt::join(hidden, ", ")),
      fmt::format("unset {}, or give the container these GPUs", pairing.rules.visible_devices));
}

}  // namespace

std::vector<Reason> judge_gpus(const Survey& survey) {
  const std::vector<GpuEntry> gpus = survey.all_gpus();
  if (gpus.empty()) return {explain_absence(survey)};
  std::vector<Reason> problems;
  for (const GpuEntry& gpu : gpus) {
    const auto problem = gpu.left_out ? explain_left_out(survey, gpus, gpu) : judge_needed(survey, gpu);
    if (problem) add_reasons(problems, {*problem});
  }
  return problems;
}

}  // namespace skua::info
