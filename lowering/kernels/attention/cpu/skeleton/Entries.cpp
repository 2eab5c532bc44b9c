// The part of CPU attention that is compiled for each op: loops that take the
// regions over a tile, and entries that hand those loops to the library.
#include "lowering/kernels/Dropout.h"
#include "lowering/kernels/attention/cpu/library/Tile.h"
#include "lowering/kernels/attention/cpu/skeleton/Specialization.h"

using namespace shiplap::cpu;

namespace {

/// The regions' first four arguments. The fault word stays in a register, so
/// that a check needs no store.
struct Call {
  SHIPLAP_INLINE explicit Call(const Head &head)
      : environment(head.environment), b(head.b), h(head.h),
        sharedFault(head.arguments.fault) {}
  SHIPLAP_INLINE ~Call() {
    if (fault)
      __atomic_store_n(sharedFault, fault, __ATOMIC_RELAXED);
  }

  const int64_t *environment;
  int32_t fault = 0;
  int64_t b, h;
  int32_t *sharedFault;
};

} // namespace

static Verdict judgeMask(const Head &head, Range queries, Range keys) {
  Call call(head);
  uint32_t answer =
      shiplap_tiles(call.environment, &call.fault, call.b, call.h,
                    queries.begin, queries.end - 1, keys.begin, keys.end - 1);
  return !(answer & 1) ? Verdict::None
         : answer & 2  ? Verdict::All
                       : Verdict::Some;
}

static void applyMask(const Head &head, const Tile &tile, int64_t rows,
                      uint64_t *bits) {
  Call call(head);
  int64_t query = tile.firstQuery, key = tile.firstKey, keys = tile.keys;
  __builtin_assume(rows > 0 && keys > 0);
  for (int64_t row = 0; row < rows; ++row) {
    uint64_t candidates = bits[row], kept = 0;
    for (int64_t column = 0; column < keys; column += kLanes)
      kept |= uint64_t{shiplap_mask(call.environment, &call.fault, call.b,
                                    call.h, query + row, key + column,
                                    candidates >> column)}
              << column;
    bits[row] = kept & candidates;
  }
}

/// Calls `visit(row, keys)` for each row of the tile's pieces.
template <typename Visit>
SHIPLAP_INLINE static void forEachRow(const Tile &tile, Visit visit) {
  for (Piece piece : tile.byQueries) {
    __builtin_assume(piece.queries.begin < piece.queries.end &&
                     piece.keys.begin < piece.keys.end);
    for (int64_t row = piece.queries.begin; row < piece.queries.end; ++row) {
      [[clang::always_inline]] visit(row, piece.keys);
    }
  }
}

static void applyScore(const Head &head, const Tile &tile, const float *scores,
                       float *results) {
  Call call(head);
  int64_t query = tile.firstQuery, key = tile.firstKey;
  forEachRow(tile, [&](int64_t row, Range keys) {
    uint64_t kept = tile.kept[row];
    for (int64_t column = keys.begin; column < keys.end; column += kLanes) {
      int64_t offset = row * kPitch + column;
      store(results + offset,
            shiplap_score(call.environment, &call.fault, call.b, call.h,
                          query + row, key + column, kept >> column,
                          load(scores + offset)));
    }
  });
}

static void applyDerivative(const Head &head, const Tile &tile,
                            const float *scores, float *grads,
                            float *const *gradients) {
  Call call(head);
  int64_t query = tile.firstQuery, key = tile.firstKey;
  // While rows add to the same element, their sums are held back. That is
  // quicker, and the element is rounded less often.
  int64_t count = shiplap_row_sums;
  Floats sums[count + 1], held[count + 1];
  float *addresses[count + 1], *heldAddresses[count + 1];
  for (int64_t i = 0; i < count; ++i) {
    held[i] = 0;
    heldAddresses[i] = nullptr;
  }
  auto release = [&](int64_t i) {
    if (heldAddresses[i])
      *heldAddresses[i] += sumLanes(held[i]);
    held[i] = 0;
  };

  forEachRow(tile, [&](int64_t row, Range keys) {
    for (int64_t i = 0; i < count; ++i)
      sums[i] = 0;
    uint64_t kept = tile.kept[row];
    for (int64_t column = keys.begin; column < keys.end; column += kLanes) {
      int64_t offset = row * kPitch + column;
      Floats grad = shiplap_derivative(
          call.environment, &call.fault, call.b, call.h, query + row,
          key + column, kept >> column, load(scores + offset),
          load(grads + offset), gradients, sums, addresses);
      store(grads + offset, choose(kept >> column, grad, 0));
    }
    for (int64_t i = 0; i < count; ++i) {
      if (addresses[i] != heldAddresses[i])
        release(i);
      heldAddresses[i] = addresses[i];
      held[i] += sums[i];
    }
  });
  for (int64_t i = 0; i < count; ++i)
    release(i);
}

SHIPLAP_INLINE static Variant getVariant(const Arguments &arguments) {
  uint32_t threshold =
      shiplap_reads_rate ? arguments.seed[1] : shiplap_dropout_threshold;
  return {.element = shiplap_element,
          .width = shiplap_width,
          .valueWidth = shiplap_value_width,
          .scale = shiplap_scale,
          .blockQueries = shiplap_block_queries,
          .blockKeys = shiplap_block_keys,
          .dropoutThreshold = threshold,
          .keptScale = shiplap_reads_rate
                           ? shiplap::dropout::keptScaleAbove(threshold)
                           : shiplap_kept_scale,
          .part = shiplap_reads_part
                      ? *reinterpret_cast<const shiplap::dropout::Part *>(
                            arguments.seed + 2)
                      : shiplap::dropout::Part(),
          .maskReadsHead = shiplap_mask_reads_head,
          .maskReadsQuery = shiplap_mask_reads_query,
          .judgeMask = shiplap_has_mask ? judgeMask : nullptr,
          .applyMask = shiplap_has_mask ? applyMask : nullptr,
          .applyScore = shiplap_has_score ? applyScore : nullptr};
}

// Each entry is an abi::CpuKernel.

extern "C" void forward(const Arguments *arguments, int64_t begin, int64_t end,
                        float *scratch) {
  runForward(*arguments, getVariant(*arguments), {begin, end}, scratch);
}

extern "C" void backward(const BackwardArguments *arguments, int64_t, int64_t,
                         float *scratch) {
  Variant variant = getVariant(*arguments);
  variant.derivativeReadsScore = shiplap_derivative_reads_score;
  variant.learned = shiplap_learned;
  variant.applyDerivative = shiplap_has_derivative ? applyDerivative : nullptr;
  runBackward(*arguments, variant, scratch);
}

extern "C" void sum_copies(const Learned *learned, int64_t begin, int64_t end,
                           float *) {
  for (int64_t i = 0; i < shiplap_learned; ++i)
    sumCopies(learned[i], {begin * kSumBlock, end * kSumBlock});
}
