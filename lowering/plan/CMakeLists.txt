shiplap_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Plan)
shiplap_library(dialects/plan passes/layout lowering/kernels)
target_sources(${library} PRIVATE ${PROJECT_SOURCE_DIR}/runtime/core/Packing.cpp)
