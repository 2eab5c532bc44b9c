#include "lowering/kernels/Tuning.h"

namespace cl = llvm::cl;

namespace shiplap::tuning {

// Each size is an upper limit. A kernel takes less if it must.
cl::opt<int> sectionMiB(
    "tune-section-mib", cl::Hidden, cl::init(16),
    cl::desc("The L2 cache that the heads which run together may fill"));
cl::opt<int> sm90Columns("tune-sm90-columns", cl::Hidden, cl::init(128),
                         cl::desc("The keys in a forward tile"));
cl::opt<int> sm90Stages("tune-sm90-stages", cl::Hidden, cl::init(4),
                        cl::desc("The tiles that are loaded ahead"));
cl::opt<int> sm80Columns("tune-sm80-columns", cl::Hidden, cl::init(64),
                         cl::desc("The columns in a tile"));
cl::opt<int> sm80Warps("tune-sm80-warps", cl::Hidden, cl::init(4),
                       cl::desc("The warps along a block's rows"));
cl::opt<int> rowCacheKiB("tune-row-cache-kib", cl::Hidden, cl::init(112),
                         cl::desc("The shared memory that holds a long row"));
cl::opt<int> columnSumParts(
    "tune-column-sum-parts", cl::Hidden, cl::init(256),
    cl::desc("The blocks of a kernel that reduces rows and sums columns"));

cl::opt<bool> tickets("tune-tickets", cl::Hidden, cl::init(true),
                      cl::desc("Blocks take masked tasks from a counter"));
cl::opt<bool> fiveMatmuls(
    "tune-five-matmuls", cl::Hidden, cl::init(true),
    cl::desc("The sm_80 backward adds to the query's gradient atomically"));
cl::opt<bool> splitTiles(
    "tune-split-tiles", cl::Hidden, cl::init(true),
    cl::desc("A block splits each f32 tile once, into shared memory"));
cl::opt<bool> epilogues("tune-epilogues", cl::Hidden, cl::init(true),
                        cl::desc("cuBLASLt computes GELUs and bias gradients"));

} // namespace shiplap::tuning
