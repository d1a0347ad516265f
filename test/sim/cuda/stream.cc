// Streams, events and copies.
#include <atomic>
#include <cstring>

#include "sim/cuda/driver.h"

struct CUevent_st {
  skua::sim::Counted counted{"event"};
  CUcontext context = nullptr;
  std::shared_ptr<skua::sim::Work> recorded;
};

namespace skua::sim::cuda {
namespace {

auto& streams() { return immortal<std::map<CUstream, std::unique_ptr<CUstream_st>>>(); }
auto& events() { return immortal<std::map<CUevent, std::unique_ptr<CUevent_st>>>(); }

// Of streams that were destroyed before it finished.
auto& orphaned_work() { return immortal<std::vector<std::shared_ptr<Work>>>(); }

CUstream create_stream(CUcontext context, unsigned flags) {
  auto* stream = new CUstream_st{context, flags, nullptr};
  streams()[stream].reset(stream);
  return stream;
}

bool is_default(CUstream stream) { return stream == stream->context->default_stream; }

CUresult wait_for(const std::shared_ptr<Work>& work) {
  return finish(work) ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
}

CUresult poll(const std::shared_ptr<Work>& work) {
  run_due_work();
  REQUIRE(!work || work->done, NOT_READY);
  return wait_for(work);
}

std::shared_ptr<Work> mark(CUstream stream) {
  auto work = std::make_shared<Work>();
  enqueue(stream, work);
  return work;
}

enum class Side : std::uint8_t { any, host, device };

// Copies that run as one piece of work in a stream.
class Transfer {
 public:
  CUresult add(CUdeviceptr to, Side to_side, CUdeviceptr from, Side from_side, std::size_t length) {
    if (length == 0) return CUDA_SUCCESS;
    Extents target;
    Extents source;
    TRY(locate(to, to_side, length, target));
    TRY(locate(from, from_side, length, source));
    const auto known_target = find_allocation(to);
    for (const auto& known : {known_target, find_allocation(from)}) {
      REQUIRE(!known || known->is_open_to(current_context()->device), INVALID_VALUE);
    }
    const bool from_pageable = !find_allocation(from);
    const bool from_host = source[0].region->on_host();
    work_->computes |= known_target && !known_target->on_host() && !from_host;
    must_block_ |= !known_target || (from_host && known_target->on_host());
    may_return_early_ &= known_target && !known_target->on_host() && !known_target->sync_memops &&
                         (from_pageable || !from_host);
    work_->add_copy(target, from_pageable && known_target ? snapshot(Vendor::cuda, source) : source);
    return CUDA_SUCCESS;
  }

  CUresult add(const CUDA_MEMCPY2D& copy) {
    const auto side = [](CUmemorytype type) {
      return type == CU_MEMORYTYPE_HOST     ? Side::host
             : type == CU_MEMORYTYPE_DEVICE ? Side::device
                                            : Side::any;
    };
    REQUIRE(copy.srcMemoryType != CU_MEMORYTYPE_ARRAY && copy.dstMemoryType != CU_MEMORYTYPE_ARRAY,
            NOT_SUPPORTED);
    REQUIRE(copy.srcPitch >= copy.srcXInBytes + copy.WidthInBytes && copy.srcPitch <= INT32_MAX,
            INVALID_VALUE);
    REQUIRE(copy.dstPitch >= copy.dstXInBytes + copy.WidthInBytes && copy.dstPitch <= INT32_MAX,
            INVALID_VALUE);
    const Side to_side = side(copy.dstMemoryType);
    const Side from_side = side(copy.srcMemoryType);
    const auto to = to_side == Side::host ? reinterpret_cast<CUdeviceptr>(copy.dstHost) : copy.dstDevice;
    const auto from = from_side == Side::host ? reinterpret_cast<CUdeviceptr>(copy.srcHost) : copy.srcDevice;
    for (std::size_t row = 0; row < copy.Height; ++row) {
      TRY(add(to + (copy.dstY + row) * copy.dstPitch + copy.dstXInBytes, to_side,
              from + (copy.srcY + row) * copy.srcPitch + copy.srcXInBytes, from_side, copy.WidthInBytes));
    }
    return CUDA_SUCCESS;
  }

  CUresult start(CUstream stream) {
    REQUIRE(stream = find_stream(stream), INVALID_HANDLE);
    enqueue(stream, work_);
    return must_block_ ? wait_for(work_) : CUDA_SUCCESS;
  }

  // Without SYNC_MEMOPS a "synchronous" copy may return before its bytes are in device memory. Here it
  // does so only while a test holds the copies.
  CUresult run() {
    const bool context_waits = (current_context()->flags & CU_CTX_SYNC_MEMOPS) != 0;
    must_block_ |= context_waits || !may_return_early_ || !work_is_held();
    return start(nullptr);
  }

 private:
  static CUresult locate(CUdeviceptr address, Side side, std::size_t length, Extents& extents) {
    extents = resolve(Vendor::cuda, address, length);
    if (extents.empty()) {
      REQUIRE(address != 0 && side != Side::device && !find_allocation(address), INVALID_VALUE);
      if (is_device_address(address)) crash("a copy took another driver's or freed memory for host memory");
      extents = pageable(Vendor::cuda, address, length);
    }
    REQUIRE(side != Side::host || !is_device_address(address), INVALID_VALUE);
    return CUDA_SUCCESS;
  }

  std::shared_ptr<Work> work_ = std::make_shared<Work>();
  bool must_block_ = false;
  bool may_return_early_ = true;
};

// Without a stream, the copy is synchronous.
CUresult copy(CUdeviceptr to, Side to_side, CUdeviceptr from, Side from_side, std::size_t length,
              std::optional<CUstream> stream = std::nullopt) {
  Transfer transfer;
  TRY(transfer.add(to, to_side, from, from_side, length));
  return stream ? transfer.start(*stream) : transfer.run();
}

CUdeviceptr address_of(const void* host) { return reinterpret_cast<CUdeviceptr>(host); }

template <class Value>
CUresult fill(CUdeviceptr to, Value value, std::size_t count, std::optional<CUstream> stream = std::nullopt) {
  REQUIRE(to % sizeof value == 0 && count <= kMemorySize, INVALID_VALUE);
  const std::vector<Value> values(count, value);
  return copy(to, Side::device, address_of(values.data()), Side::host, count * sizeof value, stream);
}

// Queues work on one aligned word of device or pinned memory.
template <class Word, class SetUp>
CUresult on_word(CUstream stream, CUdeviceptr address, const SetUp& set_up) {
  REQUIRE(stream = find_stream(stream), INVALID_HANDLE);
  const Extents extents = resolve(Vendor::cuda, address, sizeof(Word));
  REQUIRE(address % sizeof(Word) == 0 && !extents.empty(), INVALID_VALUE);
  REQUIRE(extents[0].region->kind != Kind::managed && extents[0].region->kind != Kind::pool, INVALID_VALUE);
  auto work = std::make_shared<Work>();
  set_up(*work, [extent = extents[0]] { return std::atomic_ref(*reinterpret_cast<Word*>(extent.bytes())); });
  enqueue(stream, work);
  return CUDA_SUCCESS;
}

template <class Word>
CUresult write_word(CUstream stream, CUdeviceptr address, Word value) {
  return on_word<Word>(stream, address, [value](Work& work, auto word) {
    work.then = [=](bool succeeded) {
      if (succeeded) word().store(value);
    };
  });
}

}  // namespace

CUstream find_stream(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    return check(Needs::context) == CUDA_SUCCESS ? current_context()->default_stream : nullptr;
  }
  return streams().contains(handle) ? handle : nullptr;
}

void enqueue(CUstream stream, const std::shared_ptr<Work>& work) {
  wait_for_exclusive_calls();
  // A failure stays with its stream, so that a test can go on. The real driver loses the whole context.
  if (stream->last && !(is_default(stream) && stream->last->done)) work->after.push_back(stream->last);
  // The default stream and the blocking streams of its context wait for each other.
  for (const auto& [other, owner] : streams()) {
    if (other == stream || other->context != stream->context || !other->last || other->last->done) continue;
    const bool both_block = ((stream->flags | other->flags) & CU_STREAM_NON_BLOCKING) == 0;
    if (both_block && (is_default(stream) || is_default(other))) work->after.push_back(other->last);
  }
  stream->last = work;
  submit(work);
}

CUresult synchronize(CUcontext context) {
  std::vector<std::shared_ptr<Work>> all = orphaned_work();
  for (const auto& [stream, owner] : streams()) {
    if (stream->last && (context == nullptr || stream->context == context)) all.push_back(stream->last);
  }
  bool succeeded = true;
  for (const auto& work : all) succeeded &= finish(work);
  std::erase_if(orphaned_work(), [](const auto& work) { return work->done; });
  return succeeded ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
}

void create_default_stream(CUcontext context) { context->default_stream = create_stream(context, 0); }

void destroy_streams_of(CUcontext context) {
  const auto belongs = [&](const auto& entry) { return entry.first->context == context; };
  std::erase_if(events(), belongs);
  count_live("stream", 1 - static_cast<long>(std::erase_if(streams(), belongs)));
}

}  // namespace skua::sim::cuda

using namespace skua::sim;
using namespace skua::sim::cuda;

CUresult cuStreamCreate(CUstream* phStream, unsigned Flags) {
  ENTER(context);
  REQUIRE(Flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
  REQUIRE(free_device_memory() >= kLargePage, OUT_OF_MEMORY);
  wait_for_exclusive_calls();
  *phStream = create_stream(current_context(), Flags);
  count_live("stream", 1);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* phStream, unsigned flags, int) {
  return cuStreamCreate(phStream, flags);
}

CUresult cuCtxGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  ENTER(context);
  if (leastPriority != nullptr) *leastPriority = 0;
  if (greatestPriority != nullptr) *greatestPriority = -5;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
  ENTER_RELEASE(driver);
  REQUIRE(streams().contains(hStream), INVALID_HANDLE);
  if (hStream->last && !hStream->last->done) orphaned_work().push_back(hStream->last);
  streams().erase(hStream);
  count_live("stream", -1);
  return call.injected;
}

CUresult cuStreamQuery(CUstream hStream) {
  ENTER(driver);
  REQUIRE(hStream = find_stream(hStream), INVALID_HANDLE);
  return poll(hStream->last);
}

CUresult cuStreamSynchronize(CUstream hStream) {
  ENTER_RELEASE(driver);
  REQUIRE(hStream = find_stream(hStream), INVALID_HANDLE);
  if (is_default(hStream)) wait_for_application_kernel(false);
  TRY(wait_for(is_default(hStream) ? mark(hStream) : hStream->last));
  return call.injected;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned) {
  ENTER(driver);
  REQUIRE((hStream = find_stream(hStream)) && events().contains(hEvent), INVALID_HANDLE);
  auto work = std::make_shared<Work>();
  if (hEvent->recorded) work->after.push_back(hEvent->recorded);
  enqueue(hStream, work);
  return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned) {
  ENTER(context);
  return write_word(stream, addr, value);
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr addr, cuuint64_t value, unsigned) {
  ENTER(context);
  return write_word(stream, addr, value);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags) {
  ENTER(context);
  REQUIRE(flags == CU_STREAM_WAIT_VALUE_GEQ || flags == CU_STREAM_WAIT_VALUE_EQ, NOT_SUPPORTED);
  return on_word<cuuint32_t>(stream, addr, [=](Work& work, auto word) {
    work.may_start = [=] {
      const auto ahead = static_cast<std::int32_t>(word().load() - value);
      return flags == CU_STREAM_WAIT_VALUE_EQ ? ahead == 0 : ahead >= 0;
    };
  });
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* paramArray,
                            unsigned flags) {
  ENTER(context);
  REQUIRE(count > 0 && count < 256 && flags == 0, INVALID_VALUE);
  for (unsigned i = 0; i < count; ++i) {
    const auto& write = paramArray[i].writeValue;
    REQUIRE(write.flags == CU_STREAM_WRITE_VALUE_DEFAULT, INVALID_VALUE);
    const bool wide = write.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64;
    REQUIRE(wide || write.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32, NOT_SUPPORTED);
    TRY(wide ? write_word(stream, write.address, write.value64)
             : write_word(stream, write.address, write.value));
  }
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* phEvent, unsigned) {
  ENTER(context);
  *phEvent = new CUevent_st;
  (*phEvent)->context = current_context();
  events()[*phEvent].reset(*phEvent);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
  ENTER_RELEASE(driver);
  REQUIRE(events().erase(hEvent), INVALID_HANDLE);
  return call.injected;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  ENTER(driver);
  REQUIRE((hStream = find_stream(hStream)) && events().contains(hEvent), INVALID_HANDLE);
  REQUIRE(hStream->context == hEvent->context, INVALID_HANDLE);
  hEvent->recorded = mark(hStream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) {
  ENTER(driver);
  REQUIRE(events().contains(hEvent), INVALID_HANDLE);
  return poll(hEvent->recorded);
}

CUresult cuEventSynchronize(CUevent hEvent) {
  ENTER_RELEASE(driver);
  REQUIRE(events().contains(hEvent), INVALID_HANDLE);
  TRY(wait_for(hEvent->recorded));
  return call.injected;
}

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount) {
  ENTER(context);
  return copy(dst, Side::any, src, Side::any, ByteCount);
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount) {
  ENTER(context);
  return copy(dstDevice, Side::device, address_of(srcHost), Side::host, ByteCount);
}

CUresult cuMemcpyDtoH(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
  ENTER(context);
  return copy(address_of(dstHost), Side::host, srcDevice, Side::device, ByteCount);
}

CUresult cuMemcpyDtoD(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount) {
  ENTER(context);
  return copy(dstDevice, Side::device, srcDevice, Side::device, ByteCount);
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
  ENTER(context);
  return copy(dst, Side::any, src, Side::any, ByteCount, hStream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount, CUstream hStream) {
  ENTER(context);
  return copy(dstDevice, Side::device, address_of(srcHost), Side::host, ByteCount, hStream);
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
  ENTER(context);
  return copy(address_of(dstHost), Side::host, srcDevice, Side::device, ByteCount, hStream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
  ENTER(context);
  return copy(dstDevice, Side::device, srcDevice, Side::device, ByteCount, hStream);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* pCopy, CUstream hStream) {
  ENTER(context);
  Transfer transfer;
  TRY(transfer.add(*pCopy));
  return transfer.start(hStream);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* dsts, CUdeviceptr* srcs, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attrs, size_t* attrsIdxs, size_t numAttrs, CUstream hStream) {
  ENTER(context);
  REQUIRE(hStream != nullptr && hStream != CU_STREAM_LEGACY, INVALID_VALUE);
  REQUIRE(numAttrs > 0 && attrsIdxs[0] == 0 && attrsIdxs[numAttrs - 1] < count, INVALID_VALUE);
  for (std::size_t i = 0; i < numAttrs; ++i) {
    REQUIRE(attrs[i].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_INVALID, INVALID_VALUE);
    REQUIRE(i == 0 || attrsIdxs[i] > attrsIdxs[i - 1], INVALID_VALUE);
  }
  Transfer transfer;
  for (std::size_t i = 0; i < count; ++i) {
    REQUIRE(sizes[i] > 0, INVALID_VALUE);
    TRY(transfer.add(dsts[i], Side::any, srcs[i], Side::any, sizes[i]));
  }
  return transfer.start(hStream);
}

CUresult cuMemsetD8(CUdeviceptr dstDevice, unsigned char uc, size_t N) {
  ENTER(context);
  return fill(dstDevice, uc, N);
}

CUresult cuMemsetD32(CUdeviceptr dstDevice, unsigned ui, size_t N) {
  ENTER(context);
  return fill(dstDevice, ui, N);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  ENTER(context);
  return fill(dstDevice, uc, N, hStream);
}

// CUDA 12.8's form of the call.
#undef cuMemcpyBatchAsync
extern "C" CUresult cuMemcpyBatchAsync(CUdeviceptr* dsts, CUdeviceptr* srcs, size_t* sizes, size_t count,
                                       CUmemcpyAttributes* attrs, size_t* attrsIdxs, size_t numAttrs,
                                       size_t* failIdx, CUstream hStream) {
  if (failIdx != nullptr) *failIdx = SIZE_MAX;
  return cuMemcpyBatchAsync_v2(dsts, srcs, sizes, count, attrs, attrsIdxs, numAttrs, hStream);
}
