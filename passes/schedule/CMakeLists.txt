shiplap_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Schedule)
shiplap_library(passes/layout)
