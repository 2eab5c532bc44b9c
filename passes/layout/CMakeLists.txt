shiplap_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Layout)
shiplap_library(passes/graph)
