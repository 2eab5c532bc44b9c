shiplap_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Memory)
shiplap_library(passes/schedule)
