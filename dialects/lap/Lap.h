// The lap dialect. Its ops are described in the .td files of this folder.
#ifndef SHIPLAP_DIALECTS_LAP_LAP_H
#define SHIPLAP_DIALECTS_LAP_LAP_H

#include "dialects/size/Size.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TensorEncoding.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace shiplap::lap {

// The names of the dialect's attributes; Base.td gives their meanings.
inline constexpr llvm::StringLiteral kSymbolsAttr = "lap.symbols";
inline constexpr llvm::StringLiteral kRequiresAttr = "lap.requires";
inline constexpr llvm::StringLiteral kTargetAttr = "lap.target";
inline constexpr llvm::StringLiteral kLinkAttr = "lap.link";
inline constexpr llvm::StringLiteral kMachineAttr = "lap.machine";
inline constexpr llvm::StringLiteral kGroupsAttr = "lap.groups";
inline constexpr llvm::StringLiteral kMessagesAttr = "lap.messages";
inline constexpr llvm::StringLiteral kBucketCapAttr = "lap.bucket_cap";
inline constexpr llvm::StringLiteral kMicrobatchesAttr = "lap.microbatches";
inline constexpr llvm::StringLiteral kPassAttr = "lap.pass";
inline constexpr llvm::StringLiteral kGathersAttr = "lap.gathers";
inline constexpr llvm::StringLiteral kStageAttr = "lap.stage";
inline constexpr llvm::StringLiteral kBatchAttr = "lap.batch";
inline constexpr llvm::StringLiteral kContextAttr = "lap.context";
inline constexpr llvm::StringLiteral kBalanceAttr = "lap.balance";
inline constexpr llvm::StringLiteral kDrawnAttr = "lap.drawn";
inline constexpr llvm::StringLiteral kTermAttr = "lap.term";
inline constexpr llvm::StringLiteral kTokensAttr = "lap.tokens";
inline constexpr llvm::StringLiteral kShardedAttr = "lap.sharded";
inline constexpr llvm::StringLiteral kNameAttr = "lap.name";
inline constexpr llvm::StringLiteral kStridesAttr = "lap.strides";
inline constexpr llvm::StringLiteral kUnsignedAttr = "lap.unsigned";
inline constexpr llvm::StringLiteral kDonatedAttr = "lap.donated";
inline constexpr llvm::StringLiteral kStorageAttr = "lap.storage";
inline constexpr llvm::StringLiteral kGradientAttr = "lap.gradient";
inline constexpr llvm::StringLiteral kCostAttr = "lap.cost";
inline constexpr llvm::StringLiteral kKernelAttr = "lap.kernel";
inline constexpr llvm::StringLiteral kCallAttr = "lap.call";
inline constexpr llvm::StringLiteral kFindMasksAttr = "lap.find_masks";
inline constexpr llvm::StringLiteral kSkippedAttr = "lap.skipped";
inline constexpr llvm::StringLiteral kParametersAttr = "lap.parameters";
inline constexpr llvm::StringLiteral kPieceAttr = "lap.piece";
inline constexpr llvm::StringLiteral kModelledAttr = "lap.modelled";
inline constexpr llvm::StringLiteral kBesideCollectiveAttr =
    "lap.beside_collective";
inline constexpr llvm::StringLiteral kBuffersAttr = "lap.buffers";
inline constexpr llvm::StringLiteral kLayoutsAttr = "lap.layouts";

/// A bucket's members lie at multiples of this many bytes, for which cuBLASLt
/// picks its fastest kernels.
inline constexpr int64_t kBucketAlignment = 256;

struct Communicator : mlir::SideEffects::Resource::Base<Communicator> {
  llvm::StringRef getName() final { return "communicator"; }
};

/// Whether `type` is a ranked tensor whose encoding sizes each `?`.
bool isSizedTensor(mlir::Type type);
/// The shape of a sized tensor.
Sizes getSizes(mlir::Type type);
inline Sizes getSizes(mlir::Value value) { return getSizes(value.getType()); }
mlir::RankedTensorType getTensorType(llvm::ArrayRef<Size> sizes,
                                     mlir::Type element);
/// The bytes that one element of a tensor, or one scalar, takes in memory.
int64_t getElementBytes(mlir::Type type);
/// The typical values of the symbols in the function around, or at, `op`.
llvm::ArrayRef<int64_t> getTypicalSymbols(mlir::Operation *op);
/// The `lap.target` of a function, or "cpu" if it has none.
llvm::StringRef getTargetName(mlir::Operation *function);
inline bool isForGpu(mlir::Operation *function) {
  return getTargetName(function).starts_with("sm_");
}
/// Sizes as text for a diagnostic, such as "[s0, 384]".
std::string describe(llvm::ArrayRef<Size> sizes);

} // namespace shiplap::lap

#include "dialects/lap/Dialect.h.inc"
#include "dialects/lap/Enums.h.inc"
#include "dialects/lap/Interfaces.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/lap/Attrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/lap/Types.h.inc"

#define GET_OP_CLASSES
#include "dialects/lap/Ops.h.inc"

#endif // SHIPLAP_DIALECTS_LAP_LAP_H
