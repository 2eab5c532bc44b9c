shiplap_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Graph)
shiplap_library(passes/analysis)
