// The stand-ins give right answers, and refuse what the real libraries refuse.
#include <cmath>
#include <cublasLt.h>
#include <cuda.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nccl.h>
#include <sys/wait.h>
#include <thread>

namespace {

#define OK(call) EXPECT_EQ(int(call), 0)

constexpr const char *kIncrement = R"(
.version 8.0
.target sm_80
.address_size 64
.entry increment(.param .u64 data) {
  .reg .b64 %data;
  ld.param.u64 %data, [data];
  red.global.add.f32 [%data], 1.0;
  ret;
})";

CUcontext contextOf(int device) {
  CUcontext context = nullptr;
  OK(cuDevicePrimaryCtxRetain(&context, device));
  return context;
}

/// The emulator's device memory is the host's, so tests can watch it.
float *allocate(std::initializer_list<float> values) {
  CUdeviceptr address = 0;
  OK(cuMemAlloc(&address, values.size() * sizeof(float)));
  OK(cuMemcpyHtoD(address, values.begin(), values.size() * sizeof(float)));
  return reinterpret_cast<float *>(address);
}

CUstream makeStream() {
  CUstream stream = nullptr;
  OK(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
  return stream;
}

struct Driver : testing::Test {
  void SetUp() override {
    setenv("SHIPLAP_EMULATOR_DEVICES", "3", 1);
    OK(cuInit(0));
    OK(cuCtxPushCurrent(contextOf(0)));
    CUmodule module;
    OK(cuModuleLoadDataEx(&module, kIncrement, 0, nullptr, nullptr));
    OK(cuModuleGetFunction(&function, module, "increment"));
    stream = makeStream();
  }
  void TearDown() override {
    OK(cuDevicePrimaryCtxReset(0));
    while (cuCtxPopCurrent(nullptr) == CUDA_SUCCESS) {
    }
  }
  CUresult increment(float *data, CUstream on) const {
    void *arguments[] = {&data};
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, on, arguments,
                          nullptr);
  }

  CUfunction function;
  CUstream stream;
};

CUevent recordOn(CUstream stream) {
  CUevent event = nullptr;
  OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  OK(cuEventRecord(event, stream));
  return event;
}

/// Empty if all the device's work succeeds.
std::string finish() {
  const char *report = "";
  if (CUresult result = cuCtxSynchronize())
    cuGetErrorString(result, &report);
  return report;
}

TEST_F(Driver, AGraphRunsAtEachLaunchAndNotBefore) {
  float *data = allocate({0});
  CUstream side = makeStream();
  CUgraph graph;
  CUgraphExec instance;
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(increment(data, stream));
  OK(cuStreamWaitEvent(side, recordOn(stream), 0));
  OK(increment(data, side));
  OK(cuStreamWaitEvent(stream, recordOn(side), 0));
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuGraphInstantiate(&instance, graph, 0));
  OK(cuGraphDestroy(graph));
  for (float expected : {0.0F, 2.0F, 4.0F}) {
    OK(cuCtxSynchronize());
    EXPECT_EQ(*data, expected);
    OK(cuGraphLaunch(instance, nullptr));
  }
  OK(cuGraphExecDestroy(instance));
}

TEST_F(Driver, ACaptureHasCudasRestrictions) {
  float *data = allocate({0});
  CUstream side = makeStream();
  OK(increment(data, side));
  CUevent earlier = recordOn(side);
  auto capture = [&](const std::function<void()> &body) {
    CUgraph graph;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    body();
    CUresult result = cuStreamEndCapture(stream, &graph);
    cuGraphDestroy(graph);
    return result;
  };
  auto query = [&](CUstreamCaptureMode mode) {
    std::thread([&] {
      cuThreadExchangeStreamCaptureMode(&mode);
      cuEventQuery(earlier);
    }).join();
  };
  CUdeviceptr address;
  const std::function<void()> forbidden[] = {
      [&] { cuStreamSynchronize(stream); },
      [&] { cuCtxSynchronize(); },
      [&] { cuEventQuery(recordOn(stream)); },
      [&] { cuStreamWaitEvent(stream, earlier, 0); },
      [&] { cuMemAlloc(&address, 4); },
      [&] {
        cuMemcpyAsync(CUdeviceptr(data), CUdeviceptr(&address), 4, stream);
      },
      [&] { query(CU_STREAM_CAPTURE_MODE_GLOBAL); }};
  for (const auto &body : forbidden)
    EXPECT_EQ(capture(body), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  OK(capture([&] { query(CU_STREAM_CAPTURE_MODE_RELAXED); }));
  EXPECT_EQ(capture([&] {
              OK(cuStreamWaitEvent(side, recordOn(stream), 0));
              OK(increment(data, side));
            }),
            CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

TEST_F(Driver, MemoryStartsAsNan) {
  CUdeviceptr address;
  OK(cuMemAlloc(&address, 4));
  EXPECT_TRUE(std::isnan(*reinterpret_cast<float *>(address)));
}

TEST_F(Driver, AStreamRunsOnlyWhenItIsWaitedFor) {
  float *data = allocate({0});
  OK(increment(data, stream));
  CUevent event = recordOn(stream);
  OK(increment(data, stream));
  OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(*data, 0);
  OK(cuStreamWaitEvent(nullptr, event, 0));
  OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(*data, 1);
}

TEST_F(Driver, MemoryMustOutliveTheKernelAndAFaultSticks) {
  float word = 0;
  OK(cuMemHostRegister(&word, sizeof word, 0));
  OK(increment(&word, stream));
  OK(cuMemHostUnregister(&word));
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
  CUdeviceptr address;
  EXPECT_EQ(cuMemAlloc(&address, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Driver, AMissingWaitIsARaceInWhicheverOrderTheStreamsRun) {
  for (bool firstRunsFirst : {false, true}) {
    float *data = allocate({0});
    CUstream other = makeStream();
    OK(increment(data, stream));
    OK(increment(data, other));
    OK(cuStreamSynchronize(firstRunsFirst ? stream : other));
    EXPECT_THAT(finish(), testing::HasSubstr("race between streams"));
    OK(cuDevicePrimaryCtxReset(0));
  }
}

TEST_F(Driver, EventsAndTheHostsWaitsOrderStreams) {
  float *data = allocate({0, 0});
  CUstream second = makeStream(), third = makeStream();
  OK(increment(data, stream));
  OK(increment(data + 1, third));
  OK(cuStreamWaitEvent(second, recordOn(stream), 0));
  OK(cuStreamWaitEvent(third, recordOn(second), 0));
  OK(increment(data, third));
  OK(cuEventSynchronize(recordOn(third)));
  OK(increment(data, stream));
  EXPECT_EQ(finish(), "");
  EXPECT_EQ(*data, 3);
}

TEST_F(Driver, AWriteMustFollowEveryStreamsReads) {
  float *data = allocate({1, 2, 3});
  CUstream other = makeStream();
  auto read = [&](int first, int count, CUstream on) {
    OK(cuMemcpyAsync(CUdeviceptr(allocate({0, 0, 0})),
                     CUdeviceptr(data + first), count * sizeof(float), on));
  };
  read(1, 1, other);
  read(0, 3, stream);
  OK(increment(data, stream));
  OK(increment(data + 2, stream));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_SUCCESS);
  OK(increment(data + 1, stream));
  EXPECT_THAT(finish(), testing::HasSubstr("a copy on stream"));
}

TEST_F(Driver, AWatchdogsPollsHideNoRace) {
  float *data = allocate({0});
  OK(increment(data, stream));
  CUevent event = recordOn(stream);
  std::thread([&] {
    for (int i = 0; i < 100; ++i)
      cuEventQuery(event);
  }).join();
  EXPECT_EQ(*data, 1);
  OK(increment(data, makeStream()));
  EXPECT_THAT(finish(), testing::HasSubstr("race between streams"));
}

TEST_F(Driver, SpinningOnAnEventIsAWait) {
  float *data = allocate({0});
  OK(increment(data, stream));
  CUevent event = recordOn(stream);
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  while (cuEventQuery(event) == CUDA_ERROR_NOT_READY) {
  }
  OK(increment(data, makeStream()));
  EXPECT_EQ(finish(), "");
}

TEST_F(Driver, AKernelCannotUseAnotherDevicesMemory) {
  OK(cuCtxPushCurrent(contextOf(1)));
  float *foreign = allocate({0});
  OK(cuCtxPopCurrent(nullptr));
  OK(increment(foreign, stream));
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Driver, AForkedChildHasNoDriver) {
  if (!fork())
    _exit(cuCtxSynchronize() != CUDA_ERROR_NOT_INITIALIZED);
  int status;
  wait(&status);
  EXPECT_EQ(status, 0);
}

TEST_F(Driver, EachThreadNeedsTheContext) {
  float *data = allocate({0});
  std::thread([&] {
    EXPECT_EQ(increment(data, stream), CUDA_ERROR_INVALID_CONTEXT);
  }).join();
}

TEST_F(Driver, HandlesBelongToOneContext) {
  float *data = allocate({0});
  OK(cuCtxPushCurrent(contextOf(1)));
  CUstream foreign = makeStream();
  CUevent event;
  OK(cuEventCreate(&event, 0));
  EXPECT_EQ(increment(data, foreign), CUDA_ERROR_INVALID_HANDLE);
  OK(cuCtxPopCurrent(nullptr));
  EXPECT_EQ(increment(data, foreign), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cuEventRecord(event, stream), CUDA_ERROR_INVALID_HANDLE);
  OK(cuEventRecord(event, foreign));
}

TEST_F(Driver, TensorMapsHaveLimits) {
  alignas(CUtensorMap) char room[256];
  auto encode = [&](int at, int base, cuuint64_t size, cuuint64_t stride,
                    cuuint32_t width, cuuint32_t height) {
    cuuint64_t sizes[] = {64, size};
    cuuint32_t box[] = {width, height}, steps[] = {1, 1};
    return cuTensorMapEncodeTiled(
        reinterpret_cast<CUtensorMap *>(room + at),
        CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, room + base, sizes, &stride, box,
        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  OK(encode(0, 16, 1, 128, 64, 256));
  EXPECT_EQ(encode(32, 16, 1, 128, 64, 256), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(encode(0, 8, 1, 128, 64, 256), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(encode(0, 16, 0, 128, 64, 256), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(encode(0, 16, 1, 136, 64, 256), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(encode(0, 16, 1, 128, 72, 256), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(encode(0, 16, 1, 128, 64, 257), CUDA_ERROR_INVALID_VALUE);
}

/// D = A x B + bias, all 2 x 2.
struct CublasLt : Driver {
  cublasStatus_t multiply() {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t description;
    cublasLtMatrixLayout_t left, square;
    cublasLtMatmulPreference_t preference;
    OK(cublasLtCreate(&handle));
    OK(cublasLtMatmulDescCreate(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;
    OK(cublasLtMatmulDescSetAttribute(description,
                                      CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue,
                                      sizeof epilogue));
    const float *bias = allocate({10, 20, 30}) + biasOffset;
    OK(cublasLtMatmulDescSetAttribute(
        description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias));
    OK(cublasLtMatrixLayoutCreate(&left, leftType, 2, 2, leading));
    OK(cublasLtMatrixLayoutCreate(&square, CUDA_R_32F, 2, 2, 2));
    OK(cublasLtMatmulPreferenceCreate(&preference));
    OK(cublasLtMatmulPreferenceSetAttribute(
        preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &alignment,
        sizeof alignment));
    OK(cublasLtMatmulPreferenceSetAttribute(
        preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &promised,
        sizeof promised));
    cublasLtMatmulHeuristicResult_t chosen;
    int found;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle, description, left, square, square, square, preference, 1,
        &chosen, &found);
    float one = 1, zero = 0;
    result = allocate({0, 0, 0, 0});
    if (status == CUBLAS_STATUS_SUCCESS)
      status = cublasLtMatmul(
          handle, description, &one, allocate({1, 2, 3, 4, 5}) + leftOffset,
          left, allocate({1, 0, 1, 1}), square, &zero, result, square, result,
          square, &chosen.algo, nullptr, 0, stream);
    OK(cublasLtMatmulPreferenceDestroy(preference));
    OK(cublasLtMatrixLayoutDestroy(square));
    OK(cublasLtMatrixLayoutDestroy(left));
    OK(cublasLtMatmulDescDestroy(description));
    OK(cublasLtDestroy(handle));
    return status;
  }

  cudaDataType leftType = CUDA_R_32F;
  int leading = 2, leftOffset = 0, biasOffset = 0;
  uint32_t alignment = 256;
  uint64_t promised = 0;
  float *result = nullptr;
};

TEST_F(CublasLt, IsColumnMajor) {
  OK(multiply());
  OK(cuCtxSynchronize());
  EXPECT_EQ(std::vector(result, result + 4),
            (std::vector<float>{11, 22, 14, 26}));
}

TEST_F(CublasLt, HoldsTheCallerToTheAlignmentItDeclared) {
  leftOffset = 1;
  EXPECT_EQ(multiply(), CUBLAS_STATUS_NOT_SUPPORTED);
  alignment = 4;
  OK(multiply());
  biasOffset = 1;
  EXPECT_EQ(multiply(), CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(CublasLt, NeedsTheWorkspaceItWasPromised) {
  promised = 1024;
  EXPECT_EQ(multiply(), CUBLAS_STATUS_INVALID_VALUE);
}

TEST_F(CublasLt, RefusesMixedOperands) {
  leftType = CUDA_R_16F;
  EXPECT_EQ(multiply(), CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(CublasLt, ChecksLeadingDimensions) {
  leading = 1;
  EXPECT_EQ(multiply(), CUBLAS_STATUS_INVALID_VALUE);
  leading = 4;
  OK(multiply());
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
}

struct Nccl : Driver {
  /// Runs `body` on each rank, in a thread and on a device of its own.
  static void onRanks(int size, bool blocking,
                      const std::function<void(int)> &body) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < size; ++rank)
      ranks.emplace_back([&, rank] {
        OK(cuCtxPushCurrent(contextOf(rank)));
        stream = makeStream();
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = blocking;
        ncclCommInitRankConfig(&comm, size, id, rank, &config);
        OK(settle());
        body(rank);
        OK(ncclCommAbort(comm));
      });
  }

  static ncclResult_t settle() {
    ncclResult_t state = ncclInProgress;
    for (; state == ncclInProgress; usleep(500))
      OK(ncclCommGetAsyncError(comm, &state));
    return state;
  }

  /// The stream must hang until there is an error to report.
  static ncclResult_t awaitError() {
    while (settle() == ncclSuccess)
      EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
    return settle();
  }

  static ncclResult_t sum(float *data, size_t count) {
    return ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, stream);
  }

  /// A graph of one such sum, or null if NCCL refuses to capture it.
  static CUgraphExec captureSum(float *data) {
    CUgraph graph;
    CUgraphExec instance = nullptr;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    ncclResult_t result = sum(data, 1);
    if (result == ncclInProgress)
      result = settle();
    OK(cuStreamEndCapture(stream, &graph));
    if (result == ncclSuccess)
      OK(cuGraphInstantiate(&instance, graph, 0));
    OK(cuGraphDestroy(graph));
    return instance;
  }

  void SetUp() override {
    Driver::SetUp();
    setenv("NCCL_GRAPH_REGISTER", "0", 1);
  }

  static inline thread_local ncclComm_t comm;
  static inline thread_local CUstream stream;
};

TEST_F(Nccl, CollectivesAndMessages) {
  onRanks(3, true, [&](int rank) {
    float *data = allocate({float(rank + 1), 0, 0, 0, 0, 0});
    OK(ncclAllGather(data, data + 1, 1, ncclFloat, comm, stream));
    OK(ncclReduceScatter(data + 1, data + 4, 1, ncclFloat, ncclSum, comm,
                         stream));
    OK(ncclGroupStart());
    OK(ncclSend(data, 1, ncclFloat, (rank + 1) % 3, comm, stream));
    OK(ncclRecv(data + 5, 1, ncclFloat, (rank + 2) % 3, comm, stream));
    OK(ncclGroupEnd());
    OK(sum(data, 1));
    OK(cuStreamSynchronize(stream));
    EXPECT_EQ(std::vector(data, data + 6),
              (std::vector<float>{6, 1, 2, 3, 3.f * (rank + 1),
                                  (rank + 2) % 3 + 1.f}));
  });
}

TEST_F(Nccl, AverageRoundsItsFactor) {
  onRanks(3, true, [&](int) {
    // In bf16, 1/3 becomes 0.334, so the mean of three 1.75s is not 1.75.
    float *data = allocate({1.75});
    OK(ncclAllReduce(data, data, 2, ncclBfloat16, ncclAvg, comm, stream));
    OK(cuStreamSynchronize(stream));
    EXPECT_EQ(*data, 1.7578125);
  });
}

TEST_F(Nccl, InProgressMeansNotYetOnTheStream) {
  onRanks(2, false, [&](int) {
    float *data = allocate({1});
    EXPECT_EQ(sum(data, 1), ncclInProgress);
    EXPECT_EQ(sum(data, 1), ncclInvalidArgument);
    OK(cuStreamSynchronize(stream));
    EXPECT_EQ(*data, 1);
    OK(settle());
    OK(cuStreamSynchronize(stream));
    EXPECT_EQ(*data, 2);
  });
}

TEST_F(Nccl, OneThreadAtATimeMayPoll) {
  setenv("SHIPLAP_EMULATOR_NCCL_DELAY_MS", "10000", 1);
  onRanks(1, false, [&](int) {
    ncclResult_t state = sum(allocate({1}), 1);
    OK(ncclCommGetAsyncError(comm, &state));
    std::thread(ncclCommGetAsyncError, comm, &state).join();
    EXPECT_EQ(state, ncclInvalidUsage);
  });
  unsetenv("SHIPLAP_EMULATOR_NCCL_DELAY_MS");
}

TEST_F(Nccl, TwoRanksCannotShareADevice) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  ncclComm_t comms[2];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  for (int rank = 0; rank < 2; ++rank)
    ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config);
  comm = comms[0];
  EXPECT_EQ(settle(), ncclInvalidUsage);
  for (ncclComm_t each : comms)
    OK(ncclCommAbort(each));
}

TEST_F(Nccl, RanksMustAgree) {
  onRanks(2, true, [&](int rank) {
    OK(sum(allocate({1, 2}), 1 + rank));
    EXPECT_EQ(awaitError(), ncclInvalidUsage);
  });
}

TEST_F(Nccl, ACaptureWaitsForTheOtherRanks) {
  for (bool blocking : {true, false}) {
    std::atomic<int> arrived = 0;
    onRanks(2, blocking, [&](int rank) {
      float *data = allocate({1});
      usleep(rank * 50000);
      ++arrived;
      CUgraphExec graph = captureSum(data);
      EXPECT_EQ(arrived, 2);
      OK(cuGraphLaunch(graph, stream));
      OK(cuStreamSynchronize(stream));
      EXPECT_EQ(*data, 2);
      OK(cuGraphExecDestroy(graph));
    });
  }
}

TEST_F(Nccl, OneRankCannotCaptureAlone) {
  onRanks(2, true, [&](int rank) {
    float *data = allocate({1});
    if (rank == 0) {
      EXPECT_EQ(captureSum(data), nullptr);
      EXPECT_EQ(settle(), ncclInvalidUsage);
    } else {
      OK(sum(data, 1));
      EXPECT_EQ(awaitError(), ncclRemoteError);
    }
  });
}

TEST_F(Nccl, AReplayPairsOnlyWithItsOwnCapture) {
  for (bool runsDirectly : {true, false})
    onRanks(2, true, [&](int rank) {
      float *data = allocate({1});
      CUgraphExec graphs[] = {captureSum(data), captureSum(data)};
      if (rank == 1 && runsDirectly)
        OK(sum(data, 1));
      else
        OK(cuGraphLaunch(graphs[rank], stream));
      EXPECT_EQ(awaitError(), ncclInvalidUsage);
      for (CUgraphExec graph : graphs)
        OK(cuGraphExecDestroy(graph));
    });
}

TEST_F(Nccl, ACaptureMayNotRegisterItsBuffers) {
  unsetenv("NCCL_GRAPH_REGISTER");
  onRanks(1, true, [&](int) {
    EXPECT_EQ(captureSum(allocate({1})), nullptr);
    EXPECT_THAT(ncclGetLastError(comm), testing::HasSubstr("GRAPH_REGISTER"));
  });
}

TEST_F(Nccl, ALostRankIsAnAsynchronousError) {
  onRanks(2, true, [&](int rank) {
    float *data = allocate({1});
    OK(sum(data, 1));
    OK(cuStreamSynchronize(stream));
    if (rank == 1)
      return;
    OK(sum(data, 1));
    EXPECT_EQ(awaitError(), ncclRemoteError);
  });
}

} // namespace
