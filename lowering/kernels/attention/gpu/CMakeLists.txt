shiplap_library(lowering/kernels/attention lowering/kernels/tiles)
