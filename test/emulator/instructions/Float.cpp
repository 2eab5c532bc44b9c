// Floating-point arithmetic. The approximate instructions give the host's
// results, which lie within the errors that PTX allows them.
#include "test/emulator/instructions/Instructions.h"

#include <cfenv>

namespace shiplap::emulator {
namespace {

using U = uint64_t;

template <typename T>
T clampResult(T value, bool saturate, bool relu) {
  if (saturate)
    return value > 0 ? std::min(value, T(1)) : 0;
  return relu && value < 0 ? 0 : value;
}

Action withHostRounding(Action action, Rounding rounding) {
  if (rounding == Rounding::Nearest)
    return action;
  int mode = rounding == Rounding::Zero   ? FE_TOWARDZERO
             : rounding == Rounding::Down ? FE_DOWNWARD
                                          : FE_UPWARD;
  return [=](Warp &warp) {
    std::fesetround(mode);
    action(warp);
    std::fesetround(FE_TONEAREST);
  };
}

/// `compute` takes N floats or N doubles.
template <size_t N, typename Compute>
Action arithmetic(Statement &s, Compute compute) {
  Type type = s.takeType();
  auto rounding = Rounding(std::max(0, s.takeAny({"rn", "rz", "rm", "rp"})));
  bool flush = s.take("ftz"), saturate = s.take("sat"), relu = s.take("relu");
  if (type.kind == Type::BFloat &&
      (s.opcode == "add" || s.opcode == "sub" || s.opcode == "mul" ||
       s.opcode == "ex2" || s.opcode == "tanh"))
    s.requireSm90();

  // From sm_100 on, a second type is that of all sources but the last.
  if (int narrow = type == kF32 && !saturate ? s.takeAny({"f16", "bf16"}) : -1;
      narrow >= 0)
    return withHostRounding(
        lanewise<N>(s, type,
                    [=](auto... bits) {
                      std::array<float, N> values{
                          float(toDouble(bits, narrow ? kBF16 : kF16))...};
                      values.back() = asF32(std::array{bits...}.back());
                      return bitsOf(float(std::apply(compute, values)));
                    }),
        rounding);

  if (type == kF32 && !saturate)
    return withHostRounding(
        lanewise<N>(s, type,
                    [=](auto... bits) {
                      auto flushed = [=](U value) {
                        return flush ? flushSubnormal(value, kF32) : value;
                      };
                      float result = compute(asF32(flushed(bits))...);
                      return std::isnan(result) ? 0x7fffffff
                                                : flushed(bitsOf(result));
                    }),
        rounding);

  auto element = [=](auto... bits) {
    auto flushed = [=](U value) {
      return flush ? flushSubnormal(value, type) : value;
    };
    double result = compute(toDouble(flushed(bits), type)...);
    return flushed(
        fromDouble(clampResult(result, saturate, relu), type, rounding));
  };
  return withHostRounding(
      lanewise<N>(s, type,
                  [=](auto... bits) {
                    U low = element(bits...);
                    return type.count == 1 ? low
                                           : low | element(bits >> type.bits...)
                                                       << type.bits;
                  }),
      rounding);
}

Action decodeMinMax(Statement &s) {
  bool isMax = s.opcode == "max", keepNan = s.take("NaN");
  return arithmetic<2>(s, [=](auto a, auto b) {
    if (std::isnan(a) || std::isnan(b))
      return std::isnan(a) == keepNan ? a : b;
    bool less = a == b ? std::signbit(a) : a < b;
    return less == isMax ? b : a;
  });
}

Action decodeDivide(Statement &s) {
  bool approximate = s.takeAny({"approx", "full"}) == 0;
  return arithmetic<2>(s, [=](auto a, auto b) {
    // div.approx multiplies by a reciprocal, which underflows for these.
    return approximate && std::abs(b) > 0x1p126f ? a * (0 / b) : a / b;
  });
}

Action decodeSign(Statement &s) {
  bool isAbs = s.opcode == "abs", flush = s.take("ftz");
  Type type = s.takeType();
  U sign = U(1) << (type.bits - 1);
  return lanewise<1>(s, type, [=](U a) {
    auto element = [=](U value) {
      value = (flush ? flushSubnormal(value, type) : value) & type.mask();
      return isAbs ? value & ~sign : value ^ sign;
    };
    return type.count == 1 ? element(a)
                           : element(a) | element(a >> type.bits) << type.bits;
  });
}

Action decodeCopySign(Statement &s) {
  Type type = s.takeType();
  U sign = U(1) << (type.bits - 1);
  return lanewise<2>(s, type,
                     [=](U a, U b) { return (a & sign) | (b & ~sign); });
}

Action decodeTest(Statement &s) {
  int test = s.takeOne(
      {"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  Type type = s.takeType();
  return lanewise<1>(s, type, [=](U a) -> U {
    double value = toDouble(a, type);
    bool subnormal = value != 0 && flushSubnormal(a, type) != a;
    bool answers[] = {std::isfinite(value),
                      std::isinf(value),
                      !std::isnan(value),
                      std::isnan(value),
                      std::isfinite(value) && !subnormal,
                      subnormal};
    return answers[test];
  });
}

} // namespace

#define APPROXIMATE(value)                                                     \
  [](Statement &s) {                                                           \
    s.take("approx");                                                          \
    return arithmetic<1>(s, [](auto a) { return value; });                     \
  }
#define BINARY(value)                                                          \
  [](Statement &s) {                                                           \
    return arithmetic<2>(s, [](auto a, auto b) { return value; });             \
  }

DecoderTable floatInstructions() {
  Decoder fma = [](Statement &s) {
    return arithmetic<3>(
        s, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  };
  return {{"add", BINARY(a + b)},
          {"sub", BINARY(a - b)},
          {"mul", BINARY(a * b)},
          {"fma", fma},
          {"mad", fma},
          {"div", decodeDivide},
          {"min", decodeMinMax},
          {"max", decodeMinMax},
          {"abs", decodeSign},
          {"neg", decodeSign},
          {"copysign", decodeCopySign},
          {"testp", decodeTest},
          {"rcp", APPROXIMATE(1 / a)},
          {"sqrt", APPROXIMATE(std::sqrt(a))},
          {"rsqrt", APPROXIMATE(1 / std::sqrt(a))},
          {"sin", APPROXIMATE(std::sin(a))},
          {"cos", APPROXIMATE(std::cos(a))},
          {"lg2", APPROXIMATE(std::log2(a))},
          {"ex2", APPROXIMATE(std::exp2(a))},
          {"tanh", APPROXIMATE(std::tanh(a))}};
}

} // namespace shiplap::emulator
