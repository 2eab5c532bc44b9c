shiplap_library(lowering/module lowering/pipeline)

# One program serves as both tools, so that MLIR and LLVM ship once.
get_property(libraries GLOBAL PROPERTY SHIPLAP_LIBRARIES)
add_executable(shiplap-compile)
target_link_libraries(shiplap-compile PRIVATE ${libraries} shiplap-files mlir)
set_target_properties(shiplap-compile PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${SHIPLAP_STAGE}/bin)
add_custom_command(TARGET shiplap-compile POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink shiplap-compile
          ${SHIPLAP_STAGE}/bin/shiplap-opt)
install(TARGETS shiplap-compile)
install(FILES ${SHIPLAP_STAGE}/bin/shiplap-opt TYPE BIN)
