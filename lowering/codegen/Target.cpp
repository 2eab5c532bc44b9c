#include "lowering/codegen/Target.h"

#include "llvm/TargetParser/Host.h"

using namespace shiplap;

llvm::StringRef shiplap::Target::getName() const {
  return kind == Kind::Cpu ? "cpu" : kind == Kind::Sm80 ? "sm_80" : "sm_90a";
}

llvm::Expected<shiplap::Target> shiplap::Target::parse(llvm::StringRef name) {
  if (name == "sm_80")
    return Target{Kind::Sm80, "sm_80"};
  if (name == "sm_90a")
    return Target{Kind::Sm90a, "sm_90a"};

  Target avx2{Kind::Cpu, "x86-64-v3", {"avx2", "fma", "f16c", "bmi2"}, 8};
  Target avx512{Kind::Cpu, "x86-64-v4", avx2.cpuFeatures, 16};
  avx512.cpuFeatures.insert(avx512.cpuFeatures.end(),
                            {"avx512f", "avx512vl", "avx512bw", "avx512dq"});
  if (name == "cpu-avx2")
    return avx2;
  if (name == "cpu-avx512")
    return avx512;
  if (name != "cpu")
    return llvm::createStringError("unknown target '" + name +
                                   "': expected cpu, cpu-avx2, cpu-avx512, "
                                   "sm_80 or sm_90a");

  llvm::StringMap<bool> host = llvm::sys::getHostCPUFeatures();
  for (const Target &target : {avx512, avx2})
    if (llvm::all_of(target.cpuFeatures, [&](const std::string &feature) {
          return host.lookup(feature);
        }))
      return target;
  return llvm::createStringError("the CPU target needs AVX2, which this "
                                 "machine lacks");
}
