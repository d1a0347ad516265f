#include "gtest/support/model_hardware.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <deque>
#include <stdexcept>

#include "md/gpu/vendors.h"

namespace skua::test {
namespace {

// No processor maps user memory here.
constexpr std::uintptr_t kFirstAddress = std::uintptr_t{1} << 60;

std::uint64_t id_at(std::uintptr_t address) {
  return ModelGpu::get().allocation_id(reinterpret_cast<const void*>(address));
}

}  // namespace

class ModelGpu::Queue final : public md::CopyQueue {
 public:
  explicit Queue(md::Direction direction) : direction_(direction) { get().queues_.push_back(this); }
  ~Queue() override { std::erase(get().queues_, this); }

  Result<> submit(std::span<const md::Copy> batch) override {
    if (batch.empty() || batch.size() > kMaxBatch || batches_.size() == kMaxInFlight) {
      throw std::logic_error("a batch breaks the queue's limits");
    }
    batches_.emplace_back(batch.begin(), batch.end());
    ++get().batches;
    return {};
  }

  // One that is only ever asked is being waited for.
  Result<std::uint64_t> finished() override {
    if (++polls_ > 1000) run(0);
    if (broken_) return fail(UCS_ERR_IO_ERROR, "the model GPU failed");
    return finished_;
  }

  void run(std::uint64_t choice) {
    polls_ = 0;
    if (batches_.empty() || broken_) return;
    std::vector<md::Copy>& batch = batches_.front();
    std::swap(batch[choice % batch.size()], batch.back());
    const md::Copy copy = batch.back();
    const bool within = copy.host == nullptr;
    broken_ = (within && get().broken_byte - copy.host_on_gpu < copy.length) ||
              !get().copy({}, direction_, within ? get().bytes_at(copy.host_on_gpu, copy.length) : copy.host,
                          copy.device, copy.length);
    batch.pop_back();
    if (!batch.empty()) return;
    batches_.pop_front();
    ++finished_;
  }

 private:
  md::Direction direction_;
  std::deque<std::vector<md::Copy>> batches_;
  std::uint64_t finished_ = 0;
  unsigned polls_ = 0;
  bool broken_ = false;
};

ModelGpu& ModelGpu::get() {
  static const md::Vendor vendor{"cuda", UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED, [] {
                                   return Result<std::unique_ptr<Runtime>>(std::make_unique<ModelGpu>());
                                 }};
  static auto& gpu = (md::add_vendor(vendor), static_cast<ModelGpu&>(**md::runtime_of(vendor)));
  return gpu;
}

std::uintptr_t ModelGpu::map(std::size_t length, md::MemoryKind kind, std::uintptr_t at) {
  if (at == 0) at = kFirstAddress + next_address_;
  next_address_ = std::max(next_address_, at - kFirstAddress + length + 4096);
  const bool rdma_capable = kind == md::MemoryKind::device || kind == md::MemoryKind::vmm;
  blocks_[at] = {{this, at, length, next_id_++, 1, 0, kind, rdma_capable}, std::vector<std::byte>(length)};
  return at;
}

ModelGpu::Block* ModelGpu::block_at(std::uintptr_t address) {
  auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return nullptr;
  Block& block = (--after)->second;
  return address - block.allocation.base < block.allocation.length ? &block : nullptr;
}

std::byte* ModelGpu::bytes_at(std::uintptr_t address, std::size_t length) {
  if (address < kFirstAddress) return reinterpret_cast<std::byte*>(address);
  Block* block = block_at(address);
  if (block == nullptr || block != block_at(address + length - 1))
    throw std::logic_error("outside GPU memory");
  return &block->bytes[address - block->allocation.base];
}

void ModelGpu::run_one(std::mt19937_64& random) {
  if (!queues_.empty()) queues_[random() % queues_.size()]->run(random());
}

void ModelGpu::reset() {
  blocks_.clear();
  pinning_fails = false;
  copies_until_failure = -1;
  broken_byte = 0;
  is_full = false;
  batches = 0;
}

std::optional<md::Allocation> ModelGpu::classify(const void* address) {
  const Block* block = block_at(reinterpret_cast<std::uintptr_t>(address));
  return block != nullptr ? std::optional(block->allocation) : std::nullopt;
}

std::uint64_t ModelGpu::allocation_id(const void* address) {
  return classify(address).value_or(md::Allocation{}).id;
}

Result<void*> ModelGpu::allocate(int /*device*/, md::MemoryKind kind, std::size_t length) {
  return reinterpret_cast<void*>(map(length, kind));
}

Result<> ModelGpu::free(void* address) {
  unmap(reinterpret_cast<std::uintptr_t>(address));
  return {};
}

Result<std::unique_ptr<md::Dmabuf>> ModelGpu::export_dmabuf(const md::Allocation& allocation,
                                                            std::uintptr_t /*address*/,
                                                            std::size_t /*length*/) {
  if (!allocation.rdma_capable) throw std::logic_error("exporting this memory crashes the driver");
  return std::make_unique<md::Dmabuf>();
}

Result<std::unique_ptr<md::PinnedRange>> ModelGpu::pin(const md::Allocation& /*user*/, void* /*host*/,
                                                       std::size_t /*length*/) {
  if (pinning_fails) return fail(UCS_ERR_NO_MEMORY, "no pinned memory");
  return std::make_unique<md::PinnedRange>();
}

Result<std::unique_ptr<md::CopyQueue>> ModelGpu::create_queue(const md::Allocation& /*user*/,
                                                              md::Direction direction) {
  return std::unique_ptr<md::CopyQueue>(std::make_unique<Queue>(direction));
}

Result<std::unique_ptr<md::CopyQueue>> ModelGpu::create_device_queue(const md::Allocation& destination,
                                                                     const md::Allocation& /*source*/) {
  return create_queue(destination, md::Direction::to_device);
}

Result<std::unique_ptr<md::Mapping>> ModelGpu::allocate_shareable(const md::Allocation& /*user*/,
                                                                  std::size_t length) {
  if (is_full) return fail(UCS_ERR_NO_MEMORY, "the model GPU is full");
  auto memory = std::make_unique<md::Mapping>();
  memory->address = map(length);
  return memory;
}

Result<> ModelGpu::copy(const md::Allocation& /*allocation*/, md::Direction direction, void* host,
                        std::uintptr_t device, std::size_t length) {
  if (broken_byte - device < length || (copies_until_failure >= 0 && copies_until_failure-- == 0))
    return fail(UCS_ERR_IO_ERROR, "the model GPU failed");
  void* on_gpu = bytes_at(device, length);
  const bool to_device = direction == md::Direction::to_device;
  std::memcpy(to_device ? on_gpu : host, to_device ? host : on_gpu, length);
  return {};
}

Result<std::unique_ptr<md::NicMemory>> ModelNic::register_pointer(std::uintptr_t address, std::size_t length,
                                                                  std::uint64_t /*rights*/) {
  if (!(id_at(address) != 0 ? has_peermem : takes_host)) return system_failure("ibv_reg_mr", EFAULT);
  return add(address, length);
}

Result<std::unique_ptr<md::NicMemory>> ModelNic::register_dmabuf(const md::Dmabuf& /*dmabuf*/,
                                                                 std::uintptr_t address, std::size_t length,
                                                                 std::uint64_t /*rights*/) {
  if (!takes_dmabuf) return system_failure("ibv_reg_dmabuf_mr", EINVAL);
  return add(address, length);
}

Result<std::unique_ptr<md::NicMemory>> ModelNic::add(std::uintptr_t address, std::size_t length) {
  if (while_registering) while_registering();
  std::size_t in_bar = length;
  for (const auto& [key, region] : regions) in_bar += region.allocation != 0 ? region.length : 0;
  if (id_at(address) != 0 && in_bar > bar_bytes) return system_failure("ibv_reg_dmabuf_mr", ENOMEM);

  struct Memory : md::NicMemory {
    ~Memory() override {
      nic->regions.erase(local_key);
      ++nic->deregistrations;
    }
    ModelNic* nic = nullptr;
  };
  auto memory = std::make_unique<Memory>();
  memory->nic = this;
  memory->local_key = memory->remote_key = next_key_++;
  regions[memory->local_key] = {address, length, id_at(address)};
  return std::unique_ptr<md::NicMemory>(std::move(memory));
}

bool ModelNic::reaches(std::uint32_t key, std::uintptr_t address, std::size_t length) const {
  const auto found = regions.find(key);
  if (found == regions.end()) return false;
  const Region& region = found->second;
  return address >= region.address && address + length <= region.address + region.length &&
         id_at(region.address) == region.allocation;
}

}  // namespace skua::test
