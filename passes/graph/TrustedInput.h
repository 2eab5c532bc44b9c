#ifndef SHIPLAP_PASSES_GRAPH_TRUSTEDINPUT_H
#define SHIPLAP_PASSES_GRAPH_TRUSTEDINPUT_H

namespace shiplap {

/// Each pass verifies its input, so that it can run alone. That is a seventh of
/// the whole pipeline's time, where the input is what the passes before have
/// made. While this object lives, `normaliseInput` on its thread skips it.
class TrustedInput {
public:
  TrustedInput() { ++count; }
  TrustedInput(const TrustedInput &) = delete;
  ~TrustedInput() { --count; }

  static bool isActive() { return count > 0; }

private:
  static inline thread_local int count = 0;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_GRAPH_TRUSTEDINPUT_H
