shiplap_library(lowering/kernels/attention)

# Loops are unrolled only where the source asks, and products are fused only
# where it says fma, so that both passes round alike.
set(flags --target=x86_64-unknown-linux-gnu -fPIC
          -fno-unroll-loops -ffp-contract=off -Wno-vla-cxx-extension
          -Wno-missing-designated-field-initializers)
file(GLOB sources CONFIGURE_DEPENDS library/*.cpp)
file(GLOB headers CONFIGURE_DEPENDS library/*.h)

foreach(lanes 8 16)
  math(EXPR level "2 + ${lanes} / 8")
  math(EXPR bits "32 * ${lanes}")
  set(machine -march=x86-64-v${level} -mprefer-vector-width=${bits})
  shiplap_skeleton(${library} Skeleton${lanes} skeleton/Entries.cpp
                   ${flags} ${machine} -fno-stack-protector)

  # One object file, which the compiler holds and links into each module that
  # has attention. The build's own flags, such as sanitizers, must not reach it.
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/Library${lanes})
  set(embed ${CMAKE_CURRENT_SOURCE_DIR}/../../Embed.cmake)
  add_custom_command(
    OUTPUT ${stem}.inc
    BYPRODUCTS ${stem}.o
    COMMAND ${SHIPLAP_CLANG} -std=c++20 -O2 -ffreestanding -fno-exceptions
            -fno-rtti -fno-stack-protector -fno-vectorize -fno-slp-vectorize
            -fno-asynchronous-unwind-tables -Wall -Wextra -I ${PROJECT_SOURCE_DIR}
            ${flags} ${machine} -fvisibility=hidden -nostdlib -r ${sources}
            -o ${stem}.o
    COMMAND ${CMAKE_COMMAND} -DINPUT=${stem}.o -DOUTPUT=${stem}.inc -P ${embed}
    DEPENDS ${sources} ${headers} ${embed} Interface.h ../../Dropout.h
            ${PROJECT_SOURCE_DIR}/runtime/format/KernelAbi.h
    VERBATIM)
  target_sources(${library} PRIVATE ${stem}.inc)
endforeach()

# Never built: it puts these sources where clang-tidy and editors look for them.
add_library(${library}-lint OBJECT EXCLUDE_FROM_ALL ${sources}
                                              skeleton/Entries.cpp)
target_include_directories(${library}-lint PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(${library}-lint PRIVATE ${flags} -march=x86-64-v3)
