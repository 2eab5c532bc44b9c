# Finds MLIR, and defines the helpers that the compiler's folders share.

set(SHIPLAP_LLVM_ROOT /usr/lib/llvm-22 CACHE PATH "Where MLIR and LLVM 22 are")
set(SHIPLAP_PCH "" CACHE FILEPATH
    "A built cmake/Precompiled.h to use, so that build trees share a ccache")
find_program(MLIR_TBLGEN mlir-tblgen HINTS ${SHIPLAP_LLVM_ROOT}/bin)
find_program(SHIPLAP_CLANG clang++ HINTS ${SHIPLAP_LLVM_ROOT}/bin)
if(NOT MLIR_TBLGEN OR NOT EXISTS ${SHIPLAP_LLVM_ROOT}/lib/libMLIRIR.a)
  message(FATAL_ERROR "MLIR 22 is not under ${SHIPLAP_LLVM_ROOT}: install "
                      "libmlir-22-dev, mlir-22-tools and llvm-22-dev")
endif()

# MLIR's CMake package would link the 150 MB shared LLVM. The archives give a
# tool that needs no LLVM where it runs and starts several times faster.
file(GLOB archives ${SHIPLAP_LLVM_ROOT}/lib/libMLIR*.a
                   ${SHIPLAP_LLVM_ROOT}/lib/libLLVM*.a)
add_library(mlir INTERFACE)
target_include_directories(mlir SYSTEM INTERFACE ${SHIPLAP_LLVM_ROOT}/include)
target_link_libraries(mlir INTERFACE ${archives} z libzstd.a ${CMAKE_DL_LIBS})
# LLVM needs a newer libstdc++ than RHEL 9 has.
target_link_options(mlir INTERFACE -Wl,--gc-sections -static-libstdc++)
# A wheel's compiler is optimised. Without that it builds several times sooner.
option(SHIPLAP_OPTIMIZE_COMPILER "Build the compiler with -O2" OFF)
target_compile_options(mlir INTERFACE $<IF:$<BOOL:${SHIPLAP_OPTIMIZE_COMPILER}>,-O2,-O0>
                                      -fno-exceptions "SHELL:-Xclang -fno-pch-timestamp")

add_library(mlir-pch OBJECT EXCLUDE_FROM_ALL cmake/Precompiled.cpp)
target_link_libraries(mlir-pch PRIVATE mlir)
target_precompile_headers(mlir-pch PRIVATE cmake/Precompiled.h)

# shiplap_library([FOLDER...]): makes a library of the current folder's sources,
# and sets `library` to its name. They may include only the headers of their own
# folder, of those FOLDERs, and of the folders that those may use in turn.
function(shiplap_library)
  file(RELATIVE_PATH own ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  set(allowed ${own})
  foreach(folder ${ARGN})
    get_property(inherited GLOBAL PROPERTY SHIPLAP_USES_${folder})
    if(NOT inherited)
      message(FATAL_ERROR "${own} uses ${folder}, which must be added before it")
    endif()
    list(APPEND allowed ${inherited})
  endforeach()
  list(REMOVE_DUPLICATES allowed)
  set_property(GLOBAL PROPERTY SHIPLAP_USES_${own} ${allowed})

  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  file(GLOB headers *.h)
  foreach(source ${sources} ${headers})
    file(STRINGS ${source} lines REGEX "^#include \"(dialects|passes|lowering)/")
    list(TRANSFORM lines REPLACE "^#include \"(.*)/.*" "\\1")
    list(REMOVE_ITEM lines ${allowed})
    if(lines)
      message(FATAL_ERROR "${source} includes ${lines}, which ${own} does not use")
    endif()
  endforeach()

  string(REPLACE / - name shiplap-${own})
  set(library ${name} PARENT_SCOPE)
  add_library(${name} OBJECT ${sources})
  target_link_libraries(${name} PRIVATE mlir)
  add_dependencies(${name} shiplap-generated shiplap-format)
  if(SHIPLAP_PCH)
    target_compile_options(${name} PRIVATE "SHELL:-include-pch ${SHIPLAP_PCH}")
  else()
    target_precompile_headers(${name} REUSE_FROM mlir-pch)
  endif()
  set_property(GLOBAL APPEND PROPERTY SHIPLAP_LIBRARIES ${name})
endfunction()

# shiplap_tablegen(INPUT OUTPUT FLAG...): runs mlir-tblgen before any library.
add_custom_target(shiplap-generated)
function(shiplap_tablegen input output)
  file(GLOB definitions CONFIGURE_DEPENDS *.td)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${MLIR_TBLGEN} ${ARGN} --write-if-changed
            -I ${SHIPLAP_LLVM_ROOT}/include -I ${PROJECT_SOURCE_DIR}
            ${CMAKE_CURRENT_SOURCE_DIR}/${input} -o ${output}
    DEPENDS ${definitions})
  file(RELATIVE_PATH path ${PROJECT_BINARY_DIR}
       ${CMAKE_CURRENT_BINARY_DIR}/${output})
  string(MAKE_C_IDENTIFIER ${path} target)
  add_custom_target(${target} DEPENDS ${output})
  add_dependencies(shiplap-generated ${target})
endfunction()
