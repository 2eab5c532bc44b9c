// Translates scalar code (the body of a linalg.generic, a region of attention)
// into code that handles several elements, its lanes, at once.
#ifndef SHIPLAP_LOWERING_CODEGEN_SCALAREMITTER_H
#define SHIPLAP_LOWERING_CODEGEN_SCALAREMITTER_H

#include "dialects/size/Size.h"
#include "lowering/codegen/Expr.h"
#include "lowering/codegen/Target.h"
#include "runtime/format/KernelAbi.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/DenseMap.h"

#include <functional>

namespace shiplap {

/// The type that holds a scalar in a register: i64 for index, f32 for f16 and
/// bf16 (whose values it holds exactly), and otherwise the type itself.
mlir::Type getRegisterType(mlir::Type type);

/// Up to this step, whole vectors and a shuffle are faster than a CPU's gather.
inline constexpr int64_t kMostStep = 4;

/// One scalar for each lane. With one lane, all values are uniform.
struct LaneValue {
  /// A vector if the lanes vary freely, and otherwise lane 0's scalar. Its
  /// elements are of a register type.
  mlir::Value value;
  /// For a scalar integer: lane i holds `value + i * step`.
  int64_t step = 0;
  /// Signed bounds on an integer in every lane, active or not. They let 64-bit
  /// arithmetic run in 32 bits, and make bounds checks unnecessary.
  int64_t min = INT64_MIN, max = INT64_MAX;

  LaneValue(mlir::Value value = {}, int64_t step = 0)
      : value(value), step(step) {}
  static LaneValue consecutive(mlir::Value first) { return {first, 1}; }
  LaneValue within(int64_t low, int64_t high) const {
    LaneValue bounded = *this;
    bounded.min = low;
    bounded.max = high;
    return bounded;
  }

  explicit operator bool() const { return static_cast<bool>(value); }
  bool isVarying() const {
    return llvm::isa<mlir::VectorType>(value.getType());
  }
  bool isUniform() const { return !isVarying() && step == 0; }
};

/// A tensor in memory. An i1 element takes a byte.
struct TensorMemory {
  /// An !llvm.ptr, in any address space, to the first element.
  mlir::Value pointer;
  mlir::Type element;
  Sizes sizes;
  /// In elements.
  Sizes strides;
};

/// Emits arith, math, vector, scf and llvm ops at the builder's insertion
/// point, for `lowerToLLVM`. It caches nothing but what is bound, so one
/// emitter may serve many places in a function.
class ScalarEmitter {
public:
  /// What only the enclosing function knows. Each is asked for only if it is
  /// needed, perhaps many times, and must dominate the insertion point.
  struct Environment {
    /// The i64 value of a symbol.
    std::function<mlir::Value(unsigned)> getSymbol;
    /// A pointer to the i32 that takes an abi::Fault. It is written only on a
    /// fault, so it may as well be a local variable that is copied out later.
    std::function<mlir::Value()> getFaultWord;
  };
  /// Translates an op that the emitter does not know.
  using Hook = llvm::function_ref<mlir::LogicalResult(mlir::Operation *)>;

  /// Where some lanes' elements lie.
  struct Location {
    /// An i64 count of elements from the tensor's first.
    LaneValue offset;
    /// The i1 lanes whose indices are in range; null if all are.
    LaneValue inRange;
  };

  ScalarEmitter(mlir::OpBuilder &builder, const Target &target, unsigned lanes,
                Environment environment);

  /// Gives a value of the source, such as a block argument, its translation.
  void bind(mlir::Value source, LaneValue value);
  /// Lets tensor.extract read `source`, which must not change meanwhile.
  void bind(mlir::Value source, TensorMemory tensor);
  LaneValue lookup(mlir::Value source);
  const TensorMemory &lookupTensor(mlir::Value source) const;

  /// Sets the i1 lanes that may fault; null, as at first, means all. In other
  /// lanes a bad index or divisor gives an unspecified value, and does no harm.
  void setActive(LaneValue mask) { active = mask; }
  LaneValue getActive() const { return active; }

  /// Translates a block whose arguments are bound, and gives what its
  /// terminator yields. An op that is not understood goes to `hook`, or without
  /// one is an error. Constants may come from outside the block.
  mlir::FailureOr<llvm::SmallVector<LaneValue>> emitBlock(mlir::Block &block,
                                                          Hook hook = nullptr);
  /// Translates one op whose operands are bound, and binds its results.
  mlir::LogicalResult emitOp(mlir::Operation *op, Hook hook = nullptr);

  /// A vector of all the lanes; with one lane, the scalar.
  mlir::Value spread(LaneValue value);
  /// An i64.
  mlir::Value emitSize(const Size &size);
  /// The lanes set in both i1 masks, of which null means all.
  LaneValue intersect(LaneValue lhs, LaneValue rhs);
  /// An i1: whether the mask sets some lane.
  mlir::Value any(LaneValue mask);

  /// The offset of the elements at i64 `indices`, which are not checked.
  LaneValue getOffset(const TensorMemory &tensor,
                      llvm::ArrayRef<LaneValue> indices);
  /// The same, but an active lane out of range is a fault.
  Location locate(const TensorMemory &tensor,
                  llvm::ArrayRef<LaneValue> indices);
  /// The address of the element at a scalar offset.
  mlir::Value getAddress(const TensorMemory &tensor, mlir::Value offset);
  /// Reads the lanes in `mask`, or all if it is null, as a register type. The
  /// others get unspecified values. A uniform offset is read whatever the mask.
  /// Lane 0's address is a multiple of `alignment` bytes.
  LaneValue load(const TensorMemory &tensor, LaneValue offset,
                 LaneValue mask = {}, unsigned alignment = 1);
  /// Writes the lanes in `mask`, or all if it is null, in order.
  void store(const TensorMemory &tensor, LaneValue offset, LaneValue value,
             LaneValue mask = {}, unsigned alignment = 1);
  /// Has a CPU fetch a vector from a scalar offset on. It need not exist.
  void prefetch(const TensorMemory &tensor, mlir::Value offset);
  /// Rounds an f32 or f64 to the register value of an f16 or bf16 `type`. Other
  /// types need no rounding.
  mlir::Value round(mlir::Value value, mlir::Type type);

  unsigned getLanes() const { return lanes; }

private:
  using Expr = emit::Expr;
  using Operands = llvm::ArrayRef<LaneValue>;

  Expr wrap(mlir::Value value) { return {builder, value}; }
  /// Scalars if all the operands are uniform, and otherwise vectors. Integers
  /// are cut to `narrow` if that is given.
  emit::Exprs align(Operands operands, mlir::Type narrow = {});
  Expr spreadAs(LaneValue value, mlir::Type element);

  LaneValue emitConstant(mlir::Attribute attr);
  LaneValue emitInteger(mlir::Operation *op, Operands operands);
  LaneValue emitLinear(mlir::Operation *op, Operands operands);
  Expr emitComparison(mlir::Operation *op, LaneValue lhs, LaneValue rhs);
  Expr emitDivision(mlir::Operation *op, Expr lhs, Expr rhs);
  Expr emitConversion(mlir::Operation *op, LaneValue operand);
  void emitSameOp(mlir::Operation *op, Operands operands);
  /// `describe` gives each lane's other bits of the fault word.
  void reportFault(Expr faulty, abi::Fault fault,
                   llvm::function_ref<Expr()> describe = nullptr);

  LaneValue emitExtract(mlir::Operation *op);
  LaneValue read(const TensorMemory &tensor, LaneValue offset, LaneValue mask,
                 unsigned alignment, bool invariant);
  Expr readAnywhere(const TensorMemory &tensor, LaneValue offset,
                    LaneValue mask);
  Expr readIfNear(Expr row, mlir::Type stored, const Size &size,
                  LaneValue index, LaneValue counts,
                  llvm::function_ref<emit::Exprs()> gather);
  Expr readConsecutive(Expr address, mlir::Type stored, LaneValue mask,
                       unsigned alignment, bool invariant);
  void prefetchAhead(Expr address, mlir::Type vector);
  Expr readMasked(Expr address, mlir::Type type, Expr mask);
  void writeMasked(Expr address, Expr bits, Expr mask);
  Expr getSpacedMask(int64_t step, LaneValue mask);
  Expr readSpaced(Expr address, mlir::Type stored, int64_t step,
                  LaneValue mask);
  Expr getReadableBase(const TensorMemory &tensor);
  /// Between a register and the bits that memory holds.
  Expr pack(Expr value, mlir::Type element);
  Expr unpack(Expr bits, mlir::Type element);

  mlir::OpBuilder &builder;
  const Target &target;
  unsigned lanes;
  Environment environment;
  LaneValue active;
  llvm::DenseMap<mlir::Value, LaneValue> values;
  llvm::DenseMap<mlir::Value, TensorMemory> tensors;
};

} // namespace shiplap

#endif // SHIPLAP_LOWERING_CODEGEN_SCALAREMITTER_H
