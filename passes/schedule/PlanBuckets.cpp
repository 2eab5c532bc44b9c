#include "passes/analysis/Groups.h"
#include "passes/analysis/Settings.h"
#include "passes/schedule/BucketPlanner.h"
#include "passes/schedule/Passes.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/MapVector.h"

#include <map>

namespace shiplap {
#define GEN_PASS_DEF_PLANBUCKETS
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

namespace {
/// One operand of an all-reduce, as the pass found it.
struct Member {
  lap::AllReduceStartOp start;
  unsigned operand;
  /// The start's position in the block.
  unsigned position;
  ReadyGradient transfer;
  /// It leaves after this op too, unless that is null.
  Operation *after = nullptr;

  Value getGradient() const { return start->getOperand(operand); }
  StringAttr getName() const { return getParameter(start, operand); }
};
using Bucket = SmallVector<Member>;

/// A time for which no exchange of keys needs the link.
struct Gap {
  /// The wait that opens it, or null.
  Operation *after = nullptr;
  double begin = 0, end = INFINITY;
  /// The position of the next exchange, which no bucket of the gap may follow.
  size_t last = SIZE_MAX;
};
} // namespace

static const Member &getLatest(const Bucket &bucket) {
  return *llvm::max_element(bucket, [](const Member &lhs, const Member &rhs) {
    return lhs.position < rhs.position;
  });
}

static std::vector<Bucket> chooseBuckets(ArrayRef<Member> members,
                                         const ScheduleSettings &settings) {
  llvm::MapVector<Type, Bucket> byElement;
  for (const Member &member : members)
    byElement[getElementTypeOrSelf(member.getGradient())].push_back(member);
  std::vector<Bucket> buckets;
  for (auto &[element, sequence] : byElement) {
    std::vector<ReadyGradient> transfers;
    for (const Member &member : sequence)
      transfers.push_back(member.transfer);
    size_t begin = 0;
    for (size_t end :
         planRobustBuckets(transfers, settings.link, settings.cap)) {
      buckets.emplace_back(sequence.begin() + begin, sequence.begin() + end);
      begin = end;
    }
  }
  llvm::sort(buckets, [](const Bucket &lhs, const Bucket &rhs) {
    return std::pair(lhs.back().position, lhs.back().operand) <
           std::pair(rhs.back().position, rhs.back().operand);
  });
  return buckets;
}

static SmallVector<Gap> findGaps(func::FuncOp function,
                                 const ScheduleSettings &settings) {
  SmallVector<Gap> gaps(1);
  double now = 0, transfer = 0;
  int inFlight = 0;
  for (auto [position, op] : llvm::enumerate(function.front())) {
    now += settings.costs.getSeconds(&op);
    if (isKeyExchange(&op)) {
      ++inFlight;
      gaps.back().last = std::min(gaps.back().last, position);
      transfer += settings.getSeconds(cast<lap::StartOpInterface>(op));
    } else if (isa<lap::WaitOp>(op) &&
               isKeyExchange(op.getOperand(0).getDefiningOp()) && !--inFlight) {
      // The keys have the link for as long as they need, up to their wait.
      gaps.back().end = now - kKeySlack * std::exchange(transfer, 0);
      gaps.push_back({&op, now});
    }
  }
  return gaps;
}

/// Each gradient travels in the first gap that has room for all of it.
static std::vector<Bucket> fillGaps(SmallVector<Member> members,
                                    ArrayRef<Gap> gaps,
                                    const ScheduleSettings &settings) {
  std::vector<Bucket> buckets;
  for (const Gap &gap : gaps) {
    SmallVector<Member> taken, left;
    DenseSet<Attribute> namesLeft; // A gradient's pieces keep their order.
    double busy = gap.begin;
    for (Member member : members) {
      member.after = gap.after;
      double &ready = member.transfer.ready;
      ready = std::max(ready, gap.begin);
      double end = std::max(busy, ready) +
                   settings.link.getSeconds(member.transfer.bytes);
      if (end > gap.end || member.position > gap.last ||
          namesLeft.contains(member.getName())) {
        namesLeft.insert(left.emplace_back(member).getName());
        continue;
      }
      busy = end;
      taken.push_back(member);
    }
    llvm::append_range(buckets, chooseBuckets(taken, settings));
    members = std::move(left);
  }
  return buckets;
}

static FailureOr<std::vector<Bucket>> followPlan(ArrayRef<Member> members,
                                                 const MessagePlan &plan) {
  auto placed = [&](const Member &member) -> const MessagePlan::Placement & {
    return plan.placements.at(member.getName());
  };
  std::map<unsigned, Bucket> numbered;
  for (const Member &member : members) {
    std::optional<unsigned> number =
        plan.findBucket(member.start, member.operand);
    if (!number)
      return member.start->emitError("lap.messages wants ")
             << member.getName() << " in " << placed(member).buckets.size()
             << " pieces, which -lap-split-gradients has not made";
    Bucket &bucket = numbered[*number];
    if (!bucket.empty() && getElementTypeOrSelf(bucket[0].getGradient()) !=
                               getElementTypeOrSelf(member.getGradient()))
      return member.start->emitError("lap.messages puts ")
             << bucket[0].getName() << " and " << member.getName()
             << " in one bucket, but their element types differ";
    bucket.push_back(member);
  }
  std::vector<Bucket> buckets;
  for (auto &[number, bucket] : numbered) {
    llvm::sort(bucket, [&](const Member &lhs, const Member &rhs) {
      return placed(lhs).position < placed(rhs).position;
    });
    buckets.push_back(std::move(bucket));
  }
  return buckets;
}

/// The first op that reads a reduced gradient, or else the terminator.
static FailureOr<Operation *>
findFirstReader(ArrayRef<lap::AllReduceStartOp> starts) {
  Block *block = starts[0]->getBlock();
  Operation *first = block->getTerminator();
  for (Operation *start : starts)
    for (Operation *user : getWait(start)->getUsers())
      if (user = block->findAncestorOpInBlock(*user);
          user->isBeforeInBlock(first))
        first = user;
  if (first->isBeforeInBlock(starts.back()))
    return first->emitError(
        "reads a reduced gradient before the last gradient is computed");
  return first;
}

static void buildBucket(const Bucket &bucket, Operation *startBefore,
                        Operation *waitBefore) {
  SmallVector<Value> gradients;
  SmallVector<Attribute> names;
  for (const Member &member : bucket) {
    gradients.push_back(member.getGradient());
    names.push_back(member.getName());
  }
  lap::AllReduceStartOp first = bucket[0].start;
  std::string label = getBucketLabel(bucket[0].getName(), bucket.size());
  if (first->hasAttr(lap::kPieceAttr))
    label = first.getLabel().value_or(label).str();

  OpBuilder builder(startBefore);
  auto start = buildGradientStart(builder, first.getLoc(), gradients, names,
                                  first.getReduction(), label);
  if (Attribute piece = first->getAttr(lap::kPieceAttr))
    start->setAttr(lap::kPieceAttr, piece);
  builder.setInsertionPoint(waitBefore);
  auto wait = lap::WaitOp::create(builder, first.getLoc(), start);
  for (auto [member, reduced] : llvm::zip(bucket, wait.getResults()))
    getWait(member.start).getResult(member.operand).replaceAllUsesWith(reduced);
}

static LogicalResult planFunction(func::FuncOp function) {
  SmallVector<lap::AllReduceStartOp> starts = getGradientStarts(function);
  FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
  if (failed(settings))
    return failure();

  SmallVector<Member> members;
  SmallVector<Operation *> others;
  double compute = 0;
  for (auto [position, op] : llvm::enumerate(function.front())) {
    compute += settings->costs.getSeconds(&op);
    if (!isGradientStart(&op)) {
      if (isa<lap::StartOpInterface>(op))
        others.push_back(&op);
      continue;
    }
    for (OpOperand &operand : op.getOpOperands()) {
      int64_t bytes = llvm::alignTo(settings->costs.getBytes(operand.get()),
                                    lap::kBucketAlignment);
      members.push_back({cast<lap::AllReduceStartOp>(op),
                         operand.getOperandNumber(),
                         static_cast<unsigned>(position),
                         {compute, bytes, op.hasAttr(lap::kPieceAttr)}});
    }
  }
  if (starts.empty())
    return success();
  FailureOr<Operation *> reader = findFirstReader(starts);
  if (failed(reader))
    return failure();
  FailureOr<std::vector<Bucket>> buckets =
      settings->plan
          ? followPlan(members, *settings->plan)
          : fillGaps(members, findGaps(function, *settings), *settings);
  if (failed(buckets))
    return failure();

  // A bucket leaves when its own gradients and all earlier buckets' are ready.
  // It also follows the other collectives that a fixed plan puts before it.
  llvm::erase_if(others,
                 [&](Operation *op) { return !op->isBeforeInBlock(*reader); });
  auto followers = llvm::map_to_vector(
      others, [](Operation *op) { return op->getNextNode(); });
  DenseMap<Operation *, Operation *> afterWaits;
  const Member *latest = &members.front();
  for (const Bucket &bucket : *buckets) {
    if (const Member &own = getLatest(bucket); own.position > latest->position)
      latest = &own;
    Operation *next = latest->start;
    if (Operation *after = bucket[0].after;
        after && next->isBeforeInBlock(after))
      next = afterWaits.try_emplace(after, after->getNextNode()).first->second;
    if (const std::optional<MessagePlan> &plan = settings->plan) {
      unsigned number = *plan->findBucket(bucket[0].start, bucket[0].operand);
      size_t before =
          std::min<size_t>(plan->othersBefore[number], others.size());
      if (before && next->isBeforeInBlock(others[before - 1]))
        next = followers[before - 1];
    }
    buildBucket(bucket, next, *reader);
  }
  for (lap::AllReduceStartOp start : starts) {
    getWait(start).erase();
    start.erase();
  }
  return success();
}

namespace {
struct PlanBuckets : shiplap::impl::PlanBucketsBase<PlanBuckets> {
  void runOnOperation() override {
    if (!getOperation().isExternal() && failed(planFunction(getOperation())))
      signalPassFailure();
  }
};
} // namespace
