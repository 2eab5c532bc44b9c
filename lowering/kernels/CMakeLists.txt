shiplap_library(lowering/codegen passes/analysis)

# shiplap_skeleton(LIBRARY NAME SOURCE FLAG...): builds SOURCE to LLVM bitcode
# with clang and the FLAGs. LIBRARY's sources then `#include "NAME.inc"`, which
# holds the bitcode as a string literal.
function(shiplap_skeleton library name source)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  add_custom_command(
    OUTPUT ${stem}.inc
    BYPRODUCTS ${stem}.bc
    COMMAND ${SHIPLAP_CLANG} -std=c++20 -O2 -ffreestanding -fno-exceptions
            -fno-rtti -fno-vectorize -fno-slp-vectorize
            -Wall -Wextra -Wno-unused-parameter -I ${PROJECT_SOURCE_DIR} ${ARGN}
            -MD -MF ${stem}.d -MT ${stem}.inc -emit-llvm -c
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${stem}.bc
    COMMAND ${CMAKE_COMMAND} -DINPUT=${stem}.bc -DOUTPUT=${stem}.inc
            -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Embed.cmake
    DEPENDS ${source} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Embed.cmake
    DEPFILE ${stem}.d
    VERBATIM)
  target_sources(${library} PRIVATE ${stem}.inc)
  target_include_directories(${library} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

foreach(folder loops tiles attention attention/cpu attention/gpu grouped_matmul sort)
  add_subdirectory(${folder})
endforeach()
