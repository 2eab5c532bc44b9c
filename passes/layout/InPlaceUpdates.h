// Keeps the old elements of an argument that results overwrite for as long as
// they are read.
#ifndef SHIPLAP_PASSES_LAYOUT_INPLACEUPDATES_H
#define SHIPLAP_PASSES_LAYOUT_INPLACEUPDATES_H

#include "passes/layout/Layouts.h"

namespace shiplap {

using Overwrites =
    llvm::DenseMap<mlir::Operation *, llvm::SmallVector<mlir::Operation *>>;

/// For each op that can write a result over an argument, the earlier ops that
/// read that part of it. A new order that keeps them earlier needs no copy.
Overwrites findOverwrites(mlir::func::FuncOp function);

/// Where the layouts would destroy an element too soon, the results in that
/// argument get a copy at the function's end. False if there is no such place.
bool putOffEarlyWrites(mlir::func::FuncOp function, const Layouts &layouts);

} // namespace shiplap

#endif // SHIPLAP_PASSES_LAYOUT_INPLACEUPDATES_H
