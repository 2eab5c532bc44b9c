#include "runtime/core/Device.h"

#include "runtime/core/Error.h"
#include "runtime/cpu/Cpu.h"
#include "runtime/cuda/Gpu.h"
#include "runtime/format/IndexFault.h"

#include <ctime>

using namespace shiplap;
using namespace shiplap::runtime;

Device &Device::get(int32_t number) {
  if (number == SHIPLAP_DEVICE_CPU)
    return cpu::device();
  if (number < 0)
    fail(SHIPLAP_INVALID_ARGUMENT, "there is no device ", number);
  return cuda::Gpu::get(number);
}

int64_t runtime::now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

Error runtime::describeFault(abi::Fault fault, const format::Command &command) {
  std::string where = concat(" in '", command.name()->c_str(), "'");
  if (command.source() && command.source()->size() > 0)
    where += concat(" at ", command.source()->c_str());
  auto word = static_cast<int32_t>(fault);
  int32_t index = word >> abi::kFaultIndexShift;
  if (int32_t size = (word >> abi::kFaultSizeShift) & (abi::kFaultSizes - 1)) {
    // A negative index may or may not have been counted from the end already.
    std::string what = index < 0
                           ? concat("an index ", -index, " before the start")
                           : concat("index ", index);
    return {
        SHIPLAP_INDEX_OUT_OF_RANGE,
        concat(what, " is out of range for a dimension of size ", size, where)};
  }
  if (abi::Fault(word & ((1 << abi::kFaultSizeShift) - 1)) ==
      abi::Fault::IndexOutOfRange)
    return {SHIPLAP_INDEX_OUT_OF_RANGE, "index out of range" + where};
  if (fault == abi::Fault::DivisionByZero)
    return {SHIPLAP_DIVISION_BY_ZERO, "integer division by zero" + where};
  return {SHIPLAP_DEVICE_ERROR, concat("fault ", int(fault), where)};
}
