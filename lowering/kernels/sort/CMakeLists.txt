shiplap_library(lowering/kernels/loops)
