// The CPU device and its communicator.
#ifndef SHIPLAP_RUNTIME_CPU_CPU_H
#define SHIPLAP_RUNTIME_CPU_CPU_H

#include "runtime/core/Communicator.h"

namespace shiplap::runtime::cpu {

Device &device();

std::unique_ptr<Operation> prepareMatmul(const BoundMatmul &matmul);
std::unique_ptr<Operation> prepareGroupedMatmul(const BoundMatmul &matmul,
                                                BoundMatmul::Groups groups);

std::unique_ptr<Communicator>
createGloo(const shiplap_communicator_options &options);

} // namespace shiplap::runtime::cpu

#endif // SHIPLAP_RUNTIME_CPU_CPU_H
