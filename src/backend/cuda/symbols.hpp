// Every driver and NVRTC function that the library calls.
#pragma once

// A driver symbol is asked for by its base name and the version of the typedef that it is cast to:
// later versions of some take other arguments under the same name.
#define PEERLANE_DRIVER_SYMBOLS(X)                     \
  X(cuInit, 2000)                                      \
  X(cuGetErrorName, 6000)                              \
  X(cuGetErrorString, 6000)                            \
  X(cuDeviceGetCount, 2000)                            \
  X(cuDeviceGet, 2000)                                 \
  X(cuDeviceGetName, 2000)                             \
  X(cuDeviceGetUuid, 11040)                            \
  X(cuDeviceGetPCIBusId, 4010)                         \
  X(cuDeviceTotalMem, 3020)                            \
  X(cuDeviceGetAttribute, 2000)                        \
  X(cuDeviceCanAccessPeer, 4000)                       \
  X(cuDevicePrimaryCtxRetain, 7000)                    \
  X(cuDevicePrimaryCtxRelease, 11000)                  \
  X(cuCtxCreate, 3020)                                 \
  X(cuCtxDestroy, 4000)                                \
  X(cuCtxSynchronize, 2000)                            \
  X(cuCtxGetCurrent, 4000)                             \
  X(cuCtxGetDevice, 2000)                              \
  X(cuCtxPushCurrent, 4000)                            \
  X(cuCtxPopCurrent, 4000)                             \
  X(cuCtxEnablePeerAccess, 4000)                       \
  X(cuThreadExchangeStreamCaptureMode, 10010)          \
  X(cuStreamCreate, 2000)                              \
  X(cuStreamCreateWithPriority, 5050)                  \
  X(cuStreamWaitValue32, 11070)                        \
  X(cuStreamWriteValue32, 11070)                       \
  X(cuStreamDestroy, 4000)                             \
  X(cuStreamQuery, 2000)                               \
  X(cuStreamSynchronize, 2000)                         \
  X(cuStreamWaitEvent, 3020)                           \
  X(cuStreamGetCtx, 9020)                              \
  X(cuStreamGetId, 12000)                              \
  X(cuStreamIsCapturing, 10000)                        \
  X(cuStreamGetCaptureInfo, 11030)                     \
  X(cuUserObjectCreate, 11030)                         \
  X(cuUserObjectRelease, 11030)                        \
  X(cuGraphRetainUserObject, 11030)                    \
  X(cuEventCreate, 2000)                               \
  X(cuEventDestroy, 4000)                              \
  X(cuEventRecord, 2000)                               \
  X(cuEventQuery, 2000)                                \
  X(cuEventSynchronize, 2000)                          \
  X(cuEventElapsedTime, 2000)                          \
  X(cuMemAlloc, 3020)                                  \
  X(cuMemFree, 3020)                                   \
  X(cuMemHostAlloc, 2020)                              \
  X(cuMemFreeHost, 2000)                               \
  X(cuMemHostRegister, 6050)                           \
  X(cuMemHostUnregister, 4000)                         \
  X(cuIpcGetMemHandle, 4010)                           \
  X(cuIpcOpenMemHandle, 11000)                         \
  X(cuIpcCloseMemHandle, 4010)                         \
  X(cuMemRetainAllocationHandle, 11000)                \
  X(cuMemPoolGetAccess, 11020)                         \
  X(cuMemGetAccess, 10020)                             \
  X(cuMemGetAllocationGranularity, 10020)              \
  X(cuMemCreate, 10020)                                \
  X(cuMemRelease, 10020)                               \
  X(cuMemAddressReserve, 10020)                        \
  X(cuMemAddressFree, 10020)                           \
  X(cuMemMap, 10020)                                   \
  X(cuMemUnmap, 10020)                                 \
  X(cuMemSetAccess, 10020)                             \
  X(cuMemExportToShareableHandle, 10020)               \
  X(cuMemImportFromShareableHandle, 10020)             \
  X(cuFlushGPUDirectRDMAWrites, 11030)                 \
  X(cuPointerGetAttribute, 4000)                       \
  X(cuPointerGetAttributes, 7000)                      \
  X(cuMemcpyDtoDAsync, 3020)                           \
  X(cuMemcpyPeerAsync, 4000)                           \
  X(cuMemcpyHtoDAsync, 3020)                           \
  X(cuMemcpyDtoHAsync, 3020)                           \
  X(cuMemcpy3DAsync, 3020)                             \
  X(cuMemcpy3DPeerAsync, 4000)                         \
  X(cuMemsetD8Async, 3020)                             \
  X(cuMemsetD16Async, 3020)                            \
  X(cuMemsetD32Async, 3020)                            \
  X(cuMemsetD2D32Async, 3020)                          \
  X(cuModuleLoadDataEx, 2010)                          \
  X(cuKernelGetFunction, 12000)                        \
  X(cuModuleUnload, 2000)                              \
  X(cuModuleGetFunction, 2000)                         \
  X(cuFuncLoad, 12040)                                 \
  X(cuFuncGetAttribute, 2020)                          \
  X(cuFuncSetAttribute, 9000)                          \
  X(cuFuncGetParamInfo, 12040)                         \
  X(cuGraphCreate, 10000)                              \
  X(cuGraphDestroy, 10000)                             \
  X(cuGraphAddKernelNode, 12000)                       \
  X(cuGraphInstantiateWithFlags, 11040)                \
  X(cuGraphExecDestroy, 10000)                         \
  X(cuGraphExecKernelNodeSetParams, 12000)             \
  X(cuGraphLaunch, 10000)                              \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050) \
  X(cuOccupancyMaxActiveClusters, 11070)               \
  X(cuOccupancyMaxPotentialClusterSize, 11070)         \
  X(cuTensorMapEncodeTiled, 12000)                     \
  X(cuTensorMapEncodeIm2col, 12000)                    \
  X(cuLaunchKernelEx, 11060)                           \
  X(cuLaunchKernel, 4000)

#define PEERLANE_NVRTC_SYMBOLS(X) \
  X(nvrtcVersion)                 \
  X(nvrtcGetErrorString)          \
  X(nvrtcGetNumSupportedArchs)    \
  X(nvrtcGetSupportedArchs)       \
  X(nvrtcCreateProgram)           \
  X(nvrtcDestroyProgram)          \
  X(nvrtcAddNameExpression)       \
  X(nvrtcCompileProgram)          \
  X(nvrtcGetProgramLogSize)       \
  X(nvrtcGetProgramLog)           \
  X(nvrtcGetLoweredName)          \
  X(nvrtcGetPTXSize)              \
  X(nvrtcGetPTX)                  \
  X(nvrtcGetCUBINSize)            \
  X(nvrtcGetCUBIN)
