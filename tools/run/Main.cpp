// shiplap-run: runs a module on tensors from safetensors files.
#include "runtime/core/Verifier.h"
#include "runtime/cpu/Halves.h"
#include "tools/run/Checkpoint.h"
#include "tools/run/Describe.h"
#include "tools/run/Paths.h"
#include "tools/run/Signals.h"

#include <cmath>
#include <cstring>
#include <iostream>

using namespace shiplap;
using namespace shiplap::run;

static std::string readModule(const std::string &path) {
  std::string bytes;
  files::File file(fopen(path.c_str(), "rb"), fclose);
  if (std::error_code error =
          file ? files::readAll(file.get(), runtime::kMaxModuleBytes, bytes)
               : files::lastError())
    refuse("cannot read '", path, "': ",
           error == std::errc::file_too_large ? "it is larger than 1 GiB"
                                              : error.message());
  return bytes;
}

/// NaN unless it is a float.
static double toNumber(shiplap_dtype dtype, const std::string &bytes) {
  auto as = [&](auto number) {
    std::memcpy(&number, bytes.data(), sizeof number);
    return number;
  };
  if (dtype == SHIPLAP_F64)
    return as(double());
  float number = dtype == SHIPLAP_F32 ? as(float()) : NAN;
  if (dtype == SHIPLAP_F16 || dtype == SHIPLAP_BF16) {
    uint16_t half = as(uint16_t());
    runtime::cpu::widen(dtype, &half, &number, 1);
  }
  return number;
}

static void printLoss(const Program &program, Runner &runner, int64_t step) {
  for (size_t i = 0; i < program.signature->output_count; ++i) {
    const shiplap_view &output = runner.getOutput(i);
    if (output.rank || program.signature->output_names[i] != kLoss)
      continue;
    std::string bytes;
    runner.readOutput(i, bytes);
    std::cout << "step " << step << ": loss " << toNumber(output.dtype, bytes)
              << '\n'
              << std::flush;
  }
}

static std::string describeError(const std::exception &error) {
  return dynamic_cast<const std::bad_alloc *>(&error) ? "out of memory"
                                                      : error.what();
}

/// Gives the exit status. Whatever ends the run, it saves the steps that ended.
static int runSteps(const Program &program, int64_t first) {
  const Options &options = program.options;
  Runner runner(program);
  auto checkpoint = std::make_shared<Checkpoint>(program);
  int64_t steps = options.steps.value_or(1), done = 0;
  runner.wantsCopy = [&] { return checkpoint->isDue(); };
  runner.takeCopy = [&] { checkpoint->take(runner, first + done - 1, done); };
  try {
    if (int64_t agreed = runner.agreeOnSteps(first); agreed != first)
      checkFiles(program, first = agreed);
    deferSignals([checkpoint] { checkpoint->saveAfter(describeSignal()); });
    while (done < steps) {
      if (std::string signal = describeSignal();
          !signal.empty() && runner.canStop())
        refuse(signal);
      int64_t step = first + done;
      runner.run(step);
      bool saves = ++done == steps || options.varies(options.output);
      if (saves || (!runner.isSharded() && checkpoint->isDue()))
        runner.takeCopy();
      if (options.steps)
        printLoss(program, runner, step);
      if (saves)
        checkpoint->save();
    }
    return 0;
  } catch (const std::exception &error) {
    std::string message = describeError(error);
    try {
      if (runner.hasOutputs() && !runner.isSharded())
        runner.takeCopy();
      if (done < steps)
        runner.stop();
    } catch (const std::exception &second) {
      message += "; " + describeError(second);
    }
    checkpoint->saveAfter(message);
    exitIfSignalled();
    return 1;
  }
}

int main(int argc, char **argv) try {
  Options options = parseOptions(argc, argv);
  if (options.helps) {
    std::cout << kUsage;
    return 0;
  }
  std::string bytes = readModule(options.module);
  if (options.describes) {
    loadModule(options, bytes, SHIPLAP_DEVICE_NONE);
    describe(bytes, std::cout);
    return 0;
  }
  if (options.output.empty())
    refuse("name the file for the outputs with -o");
  watchSignals();
  Program program(options, bytes);
  int64_t first = findFirstStep(program);
  checkFiles(program, first);
  for (TensorFile &file : program.commonFiles)
    file.load();
  return runSteps(program, first);
} catch (const std::exception &error) {
  std::cerr << kErrorPrefix << describeError(error) << '\n';
  return 1;
}
