shiplap_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Pipeline)
shiplap_library(passes/attention passes/distributed passes/memory lowering/plan
                lowering/kernels/attention/cpu lowering/kernels/attention/gpu
                lowering/kernels/grouped_matmul lowering/kernels/loops
                lowering/kernels/sort)
