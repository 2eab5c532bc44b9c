#include "lowering/codegen/Target.h"

#include "llvm/TargetParser/Host.h"

using namespace shiplap;

llvm::Expected<shiplap::Target> shiplap::Target::parse(llvm::StringRef name) {
  if (const GpuTarget *gpu = findGpuTarget(name))
    return Target{gpu, gpu->name};

  Target avx2{nullptr, "x86-64-v3", {"avx2", "fma", "f16c", "bmi2"}, 8};
  Target avx512{nullptr, "x86-64-v4", avx2.cpuFeatures, 16};
  avx512.cpuFeatures.insert(avx512.cpuFeatures.end(),
                            {"avx512f", "avx512vl", "avx512bw", "avx512dq"});
  if (name == "cpu-avx2")
    return avx2;
  if (name == "cpu-avx512")
    return avx512;
  if (name != "cpu")
    return llvm::createStringError("unknown target '" + name + "': expected " +
                                   listTargets());

  llvm::StringMap<bool> host = llvm::sys::getHostCPUFeatures();
  for (const Target &target : {avx512, avx2})
    if (llvm::all_of(target.cpuFeatures, [&](const std::string &feature) {
          return host.lookup(feature);
        }))
      return target;
  return llvm::createStringError("the CPU target needs AVX2, which this "
                                 "machine lacks");
}
