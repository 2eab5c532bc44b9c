shiplap_library(lowering/kernels)

# The sizes of its tiles are holes, so the skeleton is not optimised until they
# are filled. One build then serves every width, element type and GPU.
set(flags --target=nvptx64-nvidia-cuda -march=sm_80 -Xclang=-target-feature -Xclang=+ptx80
          -nogpulib
          -fconvergent-functions -fno-unroll-loops -ffp-contract=off)
shiplap_skeleton(${library} Kernels skeleton/Entries.cpp ${flags}
                 -Xclang -disable-llvm-passes)

# Never built: it puts the skeleton where clang-tidy and editors look for it.
add_library(${library}-lint OBJECT EXCLUDE_FROM_ALL skeleton/Entries.cpp)
target_compile_options(${library}-lint PRIVATE ${flags} -ffreestanding)
