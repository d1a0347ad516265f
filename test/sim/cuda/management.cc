// A libnvidia-ml.so.1 with just enough in it for UCX's own CUDA transports to load beside the simulated
// driver. It also holds the driver calls that only cuda_ipc and wake-up need, and refuses them.
#include <cuda.h>

extern "C" const char* nvmlErrorString(int /*status*/) { return "not simulated"; }

#define REFUSE(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_ERROR_NOT_SUPPORTED; }

REFUSE(cuDeviceGetUuid, CUuuid*, CUdevice)
REFUSE(cuIpcCloseMemHandle, CUdeviceptr)
REFUSE(cuIpcGetMemHandle, CUipcMemHandle*, CUdeviceptr)
REFUSE(cuIpcOpenMemHandle, CUdeviceptr*, CUipcMemHandle, unsigned)
REFUSE(cuMemExportToShareableHandle, void*, CUmemGenericAllocationHandle, CUmemAllocationHandleType,
       unsigned long long)
REFUSE(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle*, void*, CUmemAllocationHandleType)
REFUSE(cuMemPoolExportPointer, CUmemPoolPtrExportData*, CUdeviceptr)
REFUSE(cuMemPoolExportToShareableHandle, void*, CUmemoryPool, CUmemAllocationHandleType, unsigned long long)
REFUSE(cuMemPoolImportFromShareableHandle, CUmemoryPool*, void*, CUmemAllocationHandleType,
       unsigned long long)
REFUSE(cuMemPoolImportPointer, CUdeviceptr*, CUmemoryPool, CUmemPoolPtrExportData*)
REFUSE(cuMemPoolSetAccess, CUmemoryPool, const CUmemAccessDesc*, size_t)
REFUSE(cuMemRangeGetAttribute, void*, size_t, CUmem_range_attribute, CUdeviceptr, size_t)
REFUSE(cuStreamAddCallback, CUstream, CUstreamCallback, void*, unsigned)
