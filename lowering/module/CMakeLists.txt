shiplap_library(dialects/plan lowering/kernels)
set_source_files_properties(Version.cpp PROPERTIES
                            COMPILE_DEFINITIONS SHIPLAP_VERSION="${PROJECT_VERSION}")
