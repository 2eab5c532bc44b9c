// The functions that the compiler looks for. It wraps each that takes a block
// of arguments in a kernel.
#include "lowering/kernels/tiles/skeleton/GroupedMatmul.h"
#include "lowering/kernels/tiles/skeleton/Sm80Kernels.h"
#include "lowering/kernels/tiles/skeleton/Sm90Backward.h"
#include "lowering/kernels/tiles/skeleton/Sm90Forward.h"

using namespace shiplap::gpu;

extern "C" {

void forward(const Arguments &op) { runWarpForward(op); }
void prepare(const BackwardArguments &op) { prepareStatistics(op); }
void backward(const BackwardArguments &op) { runWarpBackward(op); }
void group_forward(const Arguments &op, const TensorMaps &maps) {
  runGroupForward(op, maps);
}
void group_backward(const BackwardArguments &op, const TensorMaps &maps) {
  runGroupBackward(op, maps);
}
void convert_queries(const BackwardArguments &op) {
  convertQuerySums(op, [](Slice &tile, const Matrix &matrix, int first) {
    tile.store(matrix, first, 0);
  });
}
void stage_queries(const BackwardArguments &op) {
  convertQuerySums(op, [](Slice &tile, const Matrix &matrix, int first) {
    storeStaged(tile, ptx::getSharedMemory() + ptx::getWarp() * kStagingBytes,
                matrix, first);
  });
}
void convert_captures(const BackwardArguments &op) { convertCaptures(op); }
void grouped_matmul(const GroupedArguments &op) { runGroupedMatmul(op); }

/// Called by `shiplap_derivative`. The slots are for rows of queries and keys.
void accumulate(CaptureSums *sums, int row, int querySlot, int keySlot,
                int learned, int64_t element, float term) {
  sums->add(row, shiplap_rows_are_keys ? keySlot : querySlot, learned, element,
            term);
}
}
