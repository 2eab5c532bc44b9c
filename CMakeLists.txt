cmake_minimum_required(VERSION 3.25)
project(Shiplap VERSION 0.2.0 LANGUAGES C CXX)

option(SHIPLAP_BUILD_COMPILER "Build the compiler, which needs MLIR" ON)
option(SHIPLAP_BUILD_TESTS "Build the unit tests and the GPU emulator" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Assertions stay on: none is in a hot loop.
set(CMAKE_CXX_FLAGS_RELEASE -O2)
add_compile_options(-Wall -Wextra -Wno-unused-parameter
                    -Wno-missing-field-initializers)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})

# stage/ has the layout of the Python package's _native folder.
set(SHIPLAP_STAGE ${PROJECT_BINARY_DIR}/stage)

add_subdirectory(runtime)
if(SHIPLAP_BUILD_COMPILER)
  include(cmake/Mlir.cmake)
  add_subdirectory(dialects)
  add_subdirectory(passes)
  add_subdirectory(lowering)
endif()
add_subdirectory(tools)
if(SHIPLAP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
