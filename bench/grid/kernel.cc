#include <algorithm>
#include <array>
#include <vector>

#include "grid/payload.h"
#include "memory/cuda_driver.h"

namespace skua::bench {
namespace {

// The driver compiles this. A row of blocks serves one Message. `from` is the source's address in a copy,
// and otherwise the shift.
constexpr const char* kSource = R"(
.version 6.3
.target sm_75
.address_size 64
.visible .entry visit(.param .u64 p_table, .param .u64 p_to, .param .u64 p_from, .param .u64 p_size,
                      .param .u64 p_mask, .param .u64 p_bias, .param .u64 p_wrong, .param .u64 p_action) {
  .reg .pred done, copying, checking, differs;
  .reg .u32 row, block, blocks, threads, thread;
  .reg .u64 entry, to, from, size, mask, bias, wrong, action, key, at, step, address, word, other;
  ld.param.u64 entry, [p_table];
  ld.param.u64 to, [p_to];
  ld.param.u64 from, [p_from];
  ld.param.u64 size, [p_size];
  ld.param.u64 mask, [p_mask];
  ld.param.u64 bias, [p_bias];
  ld.param.u64 wrong, [p_wrong];
  ld.param.u64 action, [p_action];
  setp.eq.u64 checking, action, 1;
  setp.eq.u64 copying, action, 2;
  mov.u32 row, %ctaid.y;
  mad.wide.u32 entry, row, 24, entry;
  add.u32 row, row, 1;
  ld.global.u64 other, [entry];
  add.u64 to, to, other;
  ld.global.u64 other, [entry+8];
  add.u64 from, from, other;
  ld.global.u64 key, [entry+16];
  shl.b64 key, key, 40;
  add.u64 key, key, 1;
  mov.u32 block, %ctaid.x;
  mov.u32 blocks, %nctaid.x;
  mov.u32 threads, %ntid.x;
  mov.u32 thread, %tid.x;
  mad.lo.u32 thread, block, threads, thread;
  mul.wide.u32 at, thread, 8;
  mul.lo.u32 threads, threads, blocks;
  mul.wide.u32 step, threads, 8;
next:
  setp.ge.u64 done, at, size;
  @done ret;
  add.u64 address, from, at;
  shr.u64 word, address, 3;
  add.u64 word, word, key;
  mul.lo.u64 word, word, 0x9e3779b97f4a7c15;
  shr.u64 other, word, 32;
  xor.b64 word, word, other;
  and.b64 word, word, mask;
  add.u64 word, word, bias;
  @copying ld.global.u64 word, [address];
  add.u64 address, to, at;
  add.u64 at, at, step;
  @!checking st.global.u64 [address], word;
  @!checking bra next;
  ld.global.u64 other, [address];
  setp.ne.u64 differs, other, word;
  @differs st.global.u32 [wrong], row;
  bra next;
})";

enum class Action : std::uint8_t { fill, check, copy };

constexpr std::size_t kMostMessages = 4096;
constexpr unsigned kThreads = 256;
constexpr std::size_t kBytesForBlock = 8192;
constexpr std::size_t kMostBlocks = 8192;

std::uint64_t address_of(const Buffer& buffer) { return reinterpret_cast<std::uintptr_t>(buffer.data()); }

class CudaKernel : public Kernel {
 public:
  CudaKernel() {
    int highest = 0;
    CALL(cuModuleLoadData, &module_, kSource);
    CALL(cuModuleGetFunction, &function_, module_, "visit");
    CALL(cuCtxGetStreamPriorityRange, nullptr, &highest);
    CALL(cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, highest);
  }

  ~CudaKernel() override {
    DRIVER(cuStreamDestroy)(stream_);
    DRIVER(cuModuleUnload)(module_);
  }

  void fill(const Buffer& buffer, std::uint64_t peer, Words words) override {
    const Message whole{0, 0, peer};
    run(Action::fill, buffer, 0, {&whole, 1}, buffer.size(), words);
  }

  const Message* check(const Buffer& buffer, std::span<const Message> messages, std::size_t size,
                       std::size_t shift, Words words) override {
    volatile auto* row = reinterpret_cast<std::uint32_t*>(wrong_.data());
    *row = 0;
    run(Action::check, buffer, shift, messages, size, words);
    return *row == 0 ? nullptr : &messages[*row - 1];
  }

  void copy(const Buffer& to, const Buffer& from, std::span<const Message> messages, std::size_t size,
            std::size_t shift) override {
    if (messages.size() > 1) return run(Action::copy, to, address_of(from) + shift, messages, size, {});
    CALL(cuMemcpyDtoDAsync, address_of(to) + messages[0].to, address_of(from) + messages[0].from + shift,
         size, stream_);
    CALL(cuStreamSynchronize, stream_);
  }

 private:
  void run(Action action, const Buffer& to, std::uint64_t from, std::span<const Message> messages,
           std::size_t size, Words words) {
    if (messages.empty()) return;
    if (!std::ranges::equal(messages, uploaded_)) {
      table_.upload(0, std::as_bytes(messages));
      uploaded_.assign(messages.begin(), messages.end());
    }
    std::array<std::uint64_t, 8> values{address_of(table_),
                                        address_of(to),
                                        from,
                                        size,
                                        words.mask,
                                        words.bias,
                                        address_of(wrong_),
                                        static_cast<std::uint64_t>(action)};
    std::array<void*, values.size()> arguments{};
    std::ranges::transform(values, arguments.begin(), [](std::uint64_t& value) { return &value; });
    const std::size_t blocks =
        std::clamp<std::size_t>(size / kBytesForBlock, 1, kMostBlocks / messages.size());
    CALL(cuLaunchKernel, function_, blocks, messages.size(), 1, kThreads, 1, 1, 0, stream_, arguments.data(),
         nullptr);
    CALL(cuStreamSynchronize, stream_);
  }

  Buffer table_{Memory::cuda, kMostMessages * sizeof(Message)};
  Buffer wrong_{Memory::cuda_pinned, sizeof(std::uint32_t)};
  std::vector<Message> uploaded_;
  CUmodule module_ = nullptr;
  CUfunction function_ = nullptr;
  CUstream stream_ = nullptr;
};

// A check that cannot fail would pass every transfer.
void test(Kernel& kernel) {
  Buffer buffer(Memory::cuda, 3 * kBytesForBlock + 8);
  const Message whole{0, 0, 1};
  const std::size_t end = buffer.size() - 8;
  const auto passes = [&] { return kernel.check(buffer, {&whole, 1}, buffer.size(), 0, {}) == nullptr; };
  kernel.fill(buffer, whole.peer, {});
  std::uint64_t last = 0;
  buffer.download(end, std::as_writable_bytes(std::span(&last, 1)));
  const bool filled = last == Words().at(whole.peer, end) && passes();
  last ^= 1;
  buffer.upload(end, std::as_bytes(std::span(&last, 1)));
  if (!filled || passes()) throw std::runtime_error("the kernel that checks the bytes fails its own test");
}

}  // namespace

std::unique_ptr<Kernel> load_kernel() {
  auto kernel = std::make_unique<CudaKernel>();
  test(*kernel);
  return kernel;
}

}  // namespace skua::bench
