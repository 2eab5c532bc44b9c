// Rewrites a function so that it computes one part of its work: one microbatch,
// or one rank's share. The caller says where the cuts begin, and how the parts
// are joined wherever a whole is needed.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_PARTITION_H
#define SHIPLAP_PASSES_DISTRIBUTED_PARTITION_H

#include "dialects/lap/Splittable.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace shiplap {

/// A place where the function needs the whole of what it has a part or a term
/// of. The placeholder turns the one into the other, until the caller replaces
/// it.
struct Join {
  mlir::UnrealizedConversionCastOp placeholder;
  lap::Form form;

  mlir::Value getOwn() const { return placeholder->getOperand(0); }
  mlir::Value getWhole() const { return placeholder->getResult(0); }
};

class Partition {
public:
  /// What a join costs: another pass over all the parts, or a collective.
  enum class Joins { ArePasses, AreMessages };

  /// The part at hand is number `index` of `count`.
  Partition(mlir::func::FuncOp function, Size index, Size count,
            Joins cost = Joins::ArePasses)
      : function(function), index(std::move(index)), count(std::move(count)),
        joinsArePasses(cost == Joins::ArePasses) {}

  /// Only `own` will be there of `tensor`, in that form.
  void give(mlir::Value tensor, const lap::Form &form, mlir::Value own);
  /// The argument is there whole, and what is computed from it may be cut so.
  void offer(mlir::Value argument, const lap::Cut &cut);
  /// `op` is split so, whatever it reads. The caller may build its part.
  using PartBuilder = std::function<llvm::SmallVector<mlir::Value>(
      mlir::OpBuilder &, mlir::ValueRange reads)>;
  void impose(mlir::Operation *op, const lap::Split &split,
              PartBuilder build = {});
  /// `op` reads whole tensors, whatever it could do.
  void keepWhole(mlir::Operation *op) { keptWhole.insert(op); }
  /// Only a term of its result is wanted. So if it is linear and cannot follow
  /// a cut, it takes the part among zeros, with no join.
  void preferTerms(mlir::Operation *op) { summed.insert(op); }
  /// The op that owns `use` stays as it is, and reads this form there.
  void want(mlir::OpOperand &use, const lap::Form &form) {
    wanted[&use] = form;
  }

  /// Follows the cuts forward through the function. It changes nothing.
  /// `advise` sees each op first, and may impose a split on it.
  void propagate(llvm::function_ref<void(mlir::Operation *)> advise = {});
  lap::Form getForm(mlir::Value tensor) const { return forms.lookup(tensor); }
  /// The ops that need more than the part which they would get, in order.
  llvm::ArrayRef<std::pair<mlir::Operation *, lap::Cut>> getMixers() const {
    return mixers;
  }

  /// Goes back through the function, to find the forms in which each tensor is
  /// read. What is not cut is still computed in parts if only those are read.
  void findNeeds();
  llvm::SmallVector<lap::Form, 1> getNeeds(mlir::Value tensor) const {
    return needs.lookup(tensor);
  }

  /// After both of those. The joins are in the order of the block.
  std::vector<Join> rewrite();
  /// Whether the rewritten function is wrong, since it takes a shuffled axis
  /// for an ordered one.
  bool hasLostPositions() const { return lostPositions; }

private:
  void propagate(mlir::Operation *op);
  std::optional<lap::Split> followCuts(mlir::Operation *op,
                                       llvm::ArrayRef<mlir::Value> reads,
                                       bool isCheap) const;
  void passOnOffer(mlir::Operation *op, llvm::ArrayRef<mlir::Value> reads);
  void need(mlir::Value tensor, const lap::Form &form);
  void findNeeds(mlir::Operation *op);
  lap::Form getWanted(mlir::Operation *op, unsigned read) const;
  void buildPart(mlir::OpBuilder &builder, mlir::Operation *op,
                 const lap::Split &split);
  mlir::Value get(mlir::OpBuilder &builder, mlir::Value tensor,
                  const lap::Form &form);
  mlir::Value buildWhole(mlir::OpBuilder &builder, mlir::Value tensor);
  mlir::Value buildJoin(mlir::OpBuilder &builder, mlir::Value own,
                        mlir::Type whole, const lap::Form &form);

  mlir::func::FuncOp function;
  Size index, count;
  bool joinsArePasses;
  llvm::DenseSet<mlir::Operation *> keptWhole, summed;
  llvm::DenseMap<mlir::OpOperand *, lap::Form> wanted;
  llvm::DenseMap<mlir::Operation *, PartBuilder> builders;

  /// How each tensor is made, if not whole.
  llvm::DenseMap<mlir::Value, lap::Form> forms;
  llvm::DenseMap<mlir::Operation *, lap::Split> splits;
  /// Cheap tensors follow from the batch with little work, so any part can
  /// compute them whole. Offers are the cuts that they would have.
  llvm::DenseSet<mlir::Value> cheap;
  llvm::DenseMap<mlir::Value, lap::Form> offers;
  /// The tensors that follow from a join, and the whole ones among them that
  /// follow from a mixer: an op that needs the whole of a tensor that is cut.
  llvm::DenseSet<mlir::Value> joined, mixed;
  std::vector<std::pair<mlir::Operation *, lap::Cut>> mixers;

  llvm::DenseMap<mlir::Value, llvm::SmallVector<lap::Form, 1>> needs;
  /// For the ops that are not cut: the parts of them that are needed.
  llvm::DenseMap<mlir::Operation *, llvm::SmallVector<lap::Split, 1>>
      partsNeeded;
  llvm::DenseSet<mlir::Operation *> neededWhole;

  llvm::DenseMap<mlir::Value,
                 llvm::SmallVector<std::pair<lap::Form, mlir::Value>, 1>>
      built;
  std::vector<Join> joins;
  bool lostPositions = false;
};

/// How `op` passes terms on, if it is linear in the reads that are marked and
/// its result is no larger. It may ask for other reads as terms too.
std::optional<lap::Split> followTerms(mlir::Operation *op,
                                      llvm::ArrayRef<bool> isTerm);

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_PARTITION_H
