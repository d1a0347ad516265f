#include <algorithm>

#include "tools/info/loopback.h"
#include "tools/info/trials.h"

namespace skua::info {
namespace {

using md::Direction;
using Outcome = Trial::Outcome;

// Large enough to be an allocation of its own, and to stand out in the driver's memory counters.
constexpr std::size_t kBufferBytes = std::size_t{4} << 20;
// Small enough for a tight memlock limit.
constexpr std::size_t kPieceBytes = std::size_t{256} << 10;

class ZeroCopyTrial {
 public:
  ZeroCopyTrial(Trial& trial, const md::Pairing& pairing, const NicPort& port, const Announce& announce)
      : trial_(trial), pairing_(pairing), port_(port), announce_(announce) {}

  // On an error, outcome() says what it means.
  Result<> run(bool move_bytes) {
    step(Outcome::undecided, "allocating GPU memory");
    const auto buffer = GpuBuffer::allocate(trial_, kBufferBytes);
    SKUA_TRY(buffer);
    if (move_bytes) {
      // The first copies allocate bounce buffers, which must not pass for the buffer leaving the GPU.
      auto bytes = make_pattern(kBufferBytes, 1);
      SKUA_TRY(buffer->copy(Direction::to_device, bytes));
      SKUA_TRY(buffer->copy(Direction::to_host, bytes));
    }
    const auto nic = open_loopback(port_.nic.name);
    SKUA_TRY(nic);

    const auto spilled_before = spilled_bytes();
    SKUA_TRY(register_buffer(*buffer, **nic));
    outcome_ = Outcome::registered;
    if (!move_bytes) return {};
    SKUA_TRY(move_both_ways(*buffer, **nic));
    SKUA_TRY(check_placement(spilled_before));
    step(Outcome::verified, "releasing the buffer");
    return {};
  }

  Outcome outcome() const { return outcome_; }

 private:
  void step(Outcome outcome, const char* what) {
    outcome_ = outcome;
    announce_(fmt::format("over {}, {}", name_of(trial_.route), what));
  }

  Result<> register_buffer(const GpuBuffer& buffer, Loopback& nic) {
    const md::Allocation& allocation = buffer.allocation();
    step(Outcome::refused, "exporting GPU memory");
    if (const auto unfit = md::judge_allocation(allocation))
      return fail(UCS_ERR_UNSUPPORTED, "{}", unfit->text);
    SKUA_TRY(allocation.runtime->prepare_for_rdma(allocation));
    std::unique_ptr<md::Dmabuf> dmabuf;
    if (trial_.route == Route::dmabuf) {
      auto exported = allocation.runtime->export_dmabuf(
          allocation, reinterpret_cast<std::uintptr_t>(buffer.address()), kBufferBytes);
      SKUA_TRY(exported);
      dmabuf = std::move(*exported);
    }
    step(Outcome::refused, "registering GPU memory");
    return nic.register_gpu(allocation, buffer.address(), kBufferBytes, dmabuf.get());
  }

  // The GPU's own copies are the witness: a NIC that reads back what it wrote proves nothing.
  Result<> move_both_ways(const GpuBuffer& buffer, Loopback& nic) {
    step(Outcome::registered, "connecting the NIC to itself");
    const auto piece = nic.connect(port_.port.number, kPieceBytes);
    SKUA_TRY(piece);
    std::vector<std::byte> found(kBufferBytes);

    auto wanted = make_pattern(kBufferBytes, 2);
    step(Outcome::fault, "writing GPU memory through the NIC");
    for (std::size_t at = 0; at < kBufferBytes; at += kPieceBytes) {
      std::copy_n(&wanted[at], kPieceBytes, piece->data());
      SKUA_TRY(nic.write(at));
    }
    SKUA_TRY(nic.read(0));  // flushes the writes
    step(Outcome::registered, "copying from and to the GPU");
    SKUA_TRY(buffer.copy(Direction::to_host, found));
    if (const auto same = compare(found, wanted, "an RDMA write"); !same) {
      outcome_ = Outcome::fault;
      return same.error();
    }

    wanted = make_pattern(kBufferBytes, 3);
    SKUA_TRY(buffer.copy(Direction::to_device, wanted));
    step(Outcome::fault, "reading GPU memory through the NIC");
    for (std::size_t at = 0; at < kBufferBytes; at += kPieceBytes) {
      SKUA_TRY(nic.read(at));
      std::ranges::copy(*piece, &found[at]);
    }
    return compare(found, wanted, "an RDMA read");
  }

  std::optional<std::uint64_t> spilled_bytes() const {
    const char* attribute = pairing_.rules.family.spilled_attribute;
    if (attribute == nullptr || pairing_.device.unified_memory) return std::nullopt;
    return host::Root::live().number(
        fmt::format("{}/{}/{}", host::kPciDevices, pairing_.device.pci_address, attribute));
  }

  Result<> check_placement(std::optional<std::uint64_t> before) {
    const auto after = spilled_bytes();
    trial_.placement_checked = before && after;
    if (!trial_.placement_checked || *after < *before + kBufferBytes) return {};
    outcome_ = Outcome::left_vram;
    return fail(UCS_ERR_IO_ERROR, "the driver moved the buffer to host memory: {} grew by {}",
                pairing_.rules.family.spilled_attribute, host::format_bytes(*after - *before));
  }

  Trial& trial_;
  const md::Pairing& pairing_;
  const NicPort& port_;
  const Announce& announce_;
  Outcome outcome_ = Outcome::undecided;
};

}  // namespace

void try_zero_copy(Trial& trial, const md::Pairing& pairing, const NicPort& port, bool move_bytes,
                   const Announce& announce) {
  ZeroCopyTrial attempt(trial, pairing, port, announce);
  auto done = attempt.run(move_bytes);
  // The driver's counter covers other processes too, so it must grow twice.
  if (attempt.outcome() == Outcome::left_vram) done = attempt.run(move_bytes);
  if (!done) {
    trial.detail = done.error().message;
    trial.system_error = done.error().system_error;
  }
  trial.outcome = attempt.outcome();
}

}  // namespace skua::info
