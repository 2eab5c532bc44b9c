add_library(shiplap-safetensors OBJECT Safetensors.cpp)
target_link_libraries(shiplap-safetensors PUBLIC shiplap_runtime)

# It uses the runtime through the C API, and shares its way of opening CUDA.
add_executable(shiplap-run Checkpoint.cpp Describe.cpp Main.cpp Memory.cpp
               Options.cpp Paths.cpp Program.cpp Ranks.cpp Runner.cpp Shards.cpp
               Signals.cpp
               ${PROJECT_SOURCE_DIR}/runtime/core/Library.cpp
               ${PROJECT_SOURCE_DIR}/runtime/cpu/Halves.cpp
               ${PROJECT_SOURCE_DIR}/runtime/cuda/Driver.cpp)
add_dependencies(shiplap-run shiplap-format)
target_include_directories(shiplap-run SYSTEM PRIVATE ${SHIPLAP_CUDA_INCLUDE_DIRS})
target_link_libraries(shiplap-run PRIVATE shiplap-files shiplap-safetensors ${CMAKE_DL_LIBS})
set_target_properties(shiplap-run PROPERTIES INSTALL_RPATH $ORIGIN/../lib
                      BUILD_WITH_INSTALL_RPATH ON
                      RUNTIME_OUTPUT_DIRECTORY ${SHIPLAP_STAGE}/bin)
install(TARGETS shiplap-run)
