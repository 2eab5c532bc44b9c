shiplap_library(lowering/kernels)
