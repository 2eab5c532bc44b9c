// Finds the kernels that cuBLASLt can do as part of a matmul.
#ifndef SHIPLAP_LOWERING_PLAN_EPILOGUES_H
#define SHIPLAP_LOWERING_PLAN_EPILOGUES_H

#include "dialects/plan/Plan.h"

namespace shiplap {

struct EpilogueMatch {
  plan::Epilogue kind;
  /// It comes after the matmul, and needs nothing that is computed between
  /// them.
  lap::FusionOp fusion;
};

std::optional<EpilogueMatch> findEpilogue(lap::MatmulOp matmul);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_PLAN_EPILOGUES_H
