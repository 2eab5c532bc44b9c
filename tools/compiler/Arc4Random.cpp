// Debian's LLVM calls arc4random, which glibc has only from 2.36 on. With this
// one, the compiler also starts on Ubuntu 22.04 and RHEL 9.
#include <cstdint>
#include <random>

extern "C" uint32_t arc4random() noexcept { return std::random_device()(); }
