#include "passes/attention/Passes.h"
#include "passes/attention/Ranges.h"
#include "passes/distributed/AttentionPiece.h"
#include "passes/distributed/KeyExchange.h"
#include "passes/distributed/Passes.h"
#include "passes/graph/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_DISTRIBUTEATTENTION
#include "passes/distributed/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

namespace {
class Distributor {
public:
  Distributor(AttentionOpInterface op, const TokenShares &queries,
              const TokenShares &keys)
      : op(op), builder(op.getLoc(), op), queries(queries), keys(keys),
        exchange(builder, op, queries, keys) {}

  SmallVector<Value> buildForward();
  SmallVector<Value> buildBackward();

private:
  void startFetch();
  Operation *buildOwnPiece(unsigned range);
  Operation *buildRemotePiece();
  double estimateUnsent(Operation *remote);
  Value addUp(unsigned result);

  AttentionOpInterface op;
  ScalarBuilder builder;
  const TokenShares &queries, &keys;
  KeyExchange exchange;
  /// Of keys and of values, or of their gradients.
  SmallVector<Value> futures;
  /// One for each range of this rank's keys, and one for the others'.
  SmallVector<Operation *> pieces;
};
} // namespace

void Distributor::startFetch() {
  futures = {exchange.startFetch(op.getKey(), "keys"),
             exchange.startFetch(op.getValue(), "values")};
}

/// Each range is an op of its own, so that its keys have consecutive positions.
Operation *Distributor::buildOwnPiece(unsigned range) {
  Axis axis = keys.getOwn();
  Interval local{range ? axis.own[0].count : Size(), axis.own[range].count};
  return buildAttentionPiece(builder, op, queries,
                             {buildSlice(builder, op.getKey(), 2, local),
                              buildSlice(builder, op.getValue(), 2, local),
                              axis.own[range].begin, &keys});
}

Operation *Distributor::buildRemotePiece() {
  Value key = exchange.finishFetch(futures[0]);
  Value value = exchange.finishFetch(futures[1]);
  return buildAttentionPiece(builder, op, queries,
                             {key, value, 0, &keys, /*skipsOwn=*/true});
}

/// The share of a message that will not travel. A rank that needs few keys may
/// send many, so it is the mean over the first rank and the last.
double Distributor::estimateUnsent(Operation *remote) {
  double unread = 0;
  for (int64_t rank : {int64_t{0}, keys.getRanks() - 1}) {
    TokenShares theirKeys = keys.ofRank(rank);
    Operation *piece = buildAttentionPiece(
        builder, op, queries.ofRank(rank),
        {remote->getOperand(1), remote->getOperand(2), 0, &theirKeys,
         /*skipsOwn=*/true});
    unread += estimateUnreadKeys(cast<AttentionOpInterface>(piece)) / 2;
    piece->erase();
  }
  return 1 - (1 - unread) / (1 - 1.0 / static_cast<double>(keys.getRanks()));
}

/// Tells the cost model how little of a message will travel.
static void noteUnsent(ArrayRef<Value> futures, double unsent) {
  for (Value future : unsent > 0 ? futures : ArrayRef<Value>())
    future.getDefiningOp()->setAttr(
        kSkippedAttr, Builder(future.getContext()).getF64FloatAttr(unsent));
}

SmallVector<Value> Distributor::buildForward() {
  startFetch();
  // Under a causal mask, each query then meets its own key first.
  for (unsigned range = keys.getRangesOfRank(); range-- > 0;)
    pieces.push_back(buildOwnPiece(range));
  pieces.push_back(buildRemotePiece());
  noteUnsent(futures, estimateUnsent(pieces.back()));
  for (size_t piece = 1; piece < pieces.size(); ++piece)
    dropOutweighedPairs(cast<AttentionOp>(pieces[piece]),
                        ArrayRef(pieces).take_front(piece));

  auto collect = [&](unsigned result) {
    return llvm::map_to_vector(pieces, [&](Operation *piece) -> Value {
      return piece->getResult(result);
    });
  };
  Type f32 = builder.getF32Type(),
       element = getElementTypeOrSelf(op.getQuery());
  Sizes rows = getSizes(op->getResult(1));
  auto number = [](ScalarBuilder &inner, float value) -> Value {
    return arith::ConstantOp::create(inner, inner.getF32FloatAttr(value));
  };
  auto unlessEmpty = [&](ScalarBuilder &inner, Value rowMax, Value value) {
    Value isEmpty = arith::CmpFOp::create(inner, arith::CmpFPredicate::OEQ,
                                          rowMax, number(inner, -INFINITY));
    return arith::SelectOp::create(inner, isEmpty, number(inner, 0), value);
  };
  auto mapRows = [&](ValueRange inputs, auto body) {
    return tabulate(builder, rows, f32, inputs,
                    [&](ScalarBuilder &inner, ValueRange at) -> Value {
                      return body(inner, at.drop_front(rows.size()));
                    });
  };
  Value rowMax =
      mapRows(collect(1), [](ScalarBuilder &inner, ValueRange maxima) {
        Value most = maxima[0];
        for (Value other : maxima.drop_front())
          most = arith::MaximumFOp::create(inner, most, other);
        return most;
      });
  SmallVector<Value> sums;
  for (Operation *piece : pieces)
    sums.push_back(
        mapRows({piece->getResult(1), piece->getResult(2), rowMax},
                [&](ScalarBuilder &inner, ValueRange row) {
                  Value lower = arith::SubFOp::create(inner, row[0], row[2]);
                  return unlessEmpty(
                      inner, row[0],
                      math::ExpOp::create(
                          inner, arith::AddFOp::create(inner, lower, row[1])));
                }));
  Value total = mapRows(sums, buildWideSum);
  Value logSum =
      mapRows({rowMax, total}, [&](ScalarBuilder &inner, ValueRange row) {
        return unlessEmpty(inner, row[0], math::LogOp::create(inner, row[1]));
      });
  auto weights = llvm::map_to_vector(sums, [&](Value sum) {
    return mapRows(
        {rowMax, sum, total}, [&](ScalarBuilder &inner, ValueRange row) {
          return unlessEmpty(inner, row[0],
                             arith::DivFOp::create(inner, row[1], row[2]));
        });
  });
  Value output = tabulate(
      builder, getSizes(op->getResult(0)), element, collect(0),
      [&](ScalarBuilder &inner, ValueRange at) {
        SmallVector<Value> terms;
        for (auto [weight, own] : llvm::zip(weights, at.drop_front(4)))
          terms.push_back(arith::MulFOp::create(
              inner, readElement(inner, weight, at.take_front(3)),
              convertFloat(inner, own, f32)));
        return convertFloat(inner, buildWideSum(inner, terms), element);
      });
  return {output, rowMax, logSum};
}

Value Distributor::addUp(unsigned result) {
  auto terms = llvm::map_to_vector(pieces, [&](Operation *piece) -> Value {
    return piece->getResult(result);
  });
  return tabulate(builder, getSizes(terms[0]), getElementTypeOrSelf(terms[0]),
                  terms, [&](ScalarBuilder &inner, ValueRange at) {
                    return buildWideSum(inner, at.take_back(terms.size()));
                  });
}

/// Keys are fetched again, since saving them would undo the gain in memory.
/// They come in beside one own piece, and their gradients leave beside the
/// other. They get the first range, which has more tiles under a causal mask,
/// since only the fetch can start earlier, with -lap-fetch-early.
SmallVector<Value> Distributor::buildBackward() {
  startFetch();
  if (keys.getRangesOfRank() > 1)
    pieces.push_back(buildOwnPiece(1));
  Operation *remote = buildRemotePiece();
  double unsent = estimateUnsent(remote);
  noteUnsent(futures, unsent);
  futures = {exchange.startReturn(remote->getResult(1), "gradients of keys"),
             exchange.startReturn(remote->getResult(2), "gradients of values")};
  noteUnsent(futures, unsent);
  pieces.insert(pieces.begin(), buildOwnPiece(0));

  SmallVector<Value> results(op->getNumResults());
  for (unsigned result : {1, 2}) {
    auto own = llvm::map_to_vector(pieces, [&](Operation *piece) -> Value {
      return piece->getResult(result);
    });
    results[result] = exchange.finishReturn(
        futures[result - 1], buildConcat(builder, op.getLoc(), own, 2));
  }
  pieces.push_back(remote);
  for (auto [number, result] : llvm::enumerate(results))
    if (!result)
      result = addUp(number);
  return results;
}

/// Gives `value` another spelling of its length.
static Value withLength(OpBuilder &builder, Value value, const Size &length) {
  return getSizes(value)[2] == length
             ? value
             : buildSlice(builder, value, 2, {0, length});
}

static LogicalResult distribute(AttentionOpInterface op, TokensAttr tokens) {
  GroupAttr group = findGroupOfSequence(op, tokens.getGroup());
  if (!group)
    return failure();
  if (SizesAttr shifts = tokens.getShifts();
      shifts &&
      !(tokens.getBlock() && group.getRank().getValue().isConstant() &&
        group.getSize().getValue() == std::ssize(shifts.getValues()) + 1))
    return op.emitError("shifts need a block, a constant rank, and an entry "
                        "for each rank but the first");
  if (group.getSize().getValue() == 1) {
    op->removeAttr(kTokensAttr);
    return success();
  }
  TokenShares queries(group, tokens.getQueries().getValue(), tokens.getBlock(),
                      tokens.getShifts());
  ScalarBuilder builder(op.getLoc(), op);
  SmallVector<Value> results;
  if (!tokens.getKeys()) {
    results =
        buildAttentionPiece(builder, op, queries, {op.getKey(), op.getValue()})
            ->getResults();
  } else {
    TokenShares keys(group, tokens.getKeys().getValue(), tokens.getBlock(),
                     tokens.getShifts());
    Size length = getSizes(op.getKey())[2];
    for (OpOperand &own : op->getOpOperands().slice(1, 2))
      own.set(withLength(builder, own.get(), keys.getOwnCount()));
    Distributor distributor(op, queries, keys);
    bool isForward = isa<AttentionOp>(op);
    results =
        isForward ? distributor.buildForward() : distributor.buildBackward();
    for (Value &gradient : MutableArrayRef(results).slice(1, isForward ? 0 : 2))
      gradient = withLength(builder, gradient, length);
  }
  op->replaceAllUsesWith(results);
  op->erase();
  return success();
}

namespace {
struct DistributeAttention
    : shiplap::impl::DistributeAttentionBase<DistributeAttention> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    auto findMarked = [&] {
      return llvm::filter_to_vector(
          function.getOps<AttentionOpInterface>(),
          [](Operation *op) { return op->hasAttr(kTokensAttr); });
    };
    if (findMarked().empty())
      return;
    if (failed(normaliseInput(function)))
      return signalPassFailure();
    // The tiles that this derives say which keys must travel.
    simplifyAttention(function);
    for (AttentionOpInterface op : findMarked())
      if (failed(distribute(op, op->getAttrOfType<TokensAttr>(kTokensAttr))))
        return signalPassFailure();
    eraseDeadOps(function.front());
  }
};
} // namespace
