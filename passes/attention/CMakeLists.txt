shiplap_tablegen(Passes.td Passes.h.inc -gen-pass-decls -name Attention)
shiplap_library(dialects/lap)
