# The GPU emulator is one library that answers to the names of three. Its own
# SONAME keeps PyTorch, which loads the real ones by name, from finding it.
file(GLOB sources CONFIGURE_DEPENDS
     instructions/*.cpp machine/*.cpp ptx/*.cpp standins/*.cpp)
add_library(shiplap-emulator SHARED ${sources})
set(folder ${PROJECT_BINARY_DIR}/emulator)
set_target_properties(shiplap-emulator PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${folder} VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(shiplap-emulator SYSTEM PRIVATE
                           ${SHIPLAP_CUDA_INCLUDE_DIRS})
target_compile_options(shiplap-emulator PRIVATE
  -fno-math-errno -fno-semantic-interposition -fno-strict-aliasing)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(shiplap-emulator PRIVATE -march=x86-64-v3)
endif()
target_link_options(shiplap-emulator PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete)
target_link_libraries(shiplap-emulator PRIVATE ${CMAKE_DL_LIBS})
# driver/ goes on the library path, where the other two would hide PyTorch's.
file(MAKE_DIRECTORY ${folder}/driver)
file(CREATE_LINK ../libshiplap-emulator.so ${folder}/driver/libcuda.so.1 SYMBOLIC)
foreach(name libcuda.so.1 libcublasLt.so.13 libnccl.so.2)
  add_custom_command(TARGET shiplap-emulator POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink
            $<TARGET_FILE_NAME:shiplap-emulator> ${folder}/${name})
endforeach()

find_package(GTest REQUIRED)
add_executable(shiplap-standins-test StandinsTest.cpp)
target_include_directories(shiplap-standins-test SYSTEM PRIVATE
                           ${SHIPLAP_CUDA_INCLUDE_DIRS})
target_link_libraries(shiplap-standins-test PRIVATE shiplap-emulator
                      GTest::gmock GTest::gtest_main)
add_test(NAME standins COMMAND shiplap-standins-test)
set_tests_properties(standins PROPERTIES TIMEOUT 60)
