shiplap_library(lowering/kernels/tiles)
