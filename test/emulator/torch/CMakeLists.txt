# What PyTorch's CUDA tensors need in the emulator. It uses PyTorch's C++ ABI, so
# emulated_torch.py builds it once for each release that is imported.
cmake_minimum_required(VERSION 3.25)
project(ShiplapEmulatedTorch LANGUAGES CXX)

set(TORCH_FOLDER "" CACHE PATH "The folder of the Python package")
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../../..)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(shiplap-emulated-torch MODULE ${sources})
target_include_directories(shiplap-emulated-torch PRIVATE ${root})
target_include_directories(shiplap-emulated-torch SYSTEM PRIVATE
                           ${TORCH_FOLDER}/include ${root}/.venv/cuda/include)
target_compile_options(shiplap-emulated-torch PRIVATE -O1 -Wall)
# It links nothing of the emulator's, whose symbols are global when it is loaded.
target_link_directories(shiplap-emulated-torch PRIVATE ${TORCH_FOLDER}/lib)
target_link_libraries(shiplap-emulated-torch PRIVATE c10 c10_cuda torch_cpu
                      torch_cuda)
set_target_properties(shiplap-emulated-torch PROPERTIES SKIP_BUILD_RPATH ON)
