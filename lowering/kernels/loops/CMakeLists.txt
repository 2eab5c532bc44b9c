shiplap_library(lowering/kernels passes/graph)
