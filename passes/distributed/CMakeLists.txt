shiplap_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Distributed)
shiplap_library(passes/graph passes/attention)
