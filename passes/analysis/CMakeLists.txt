shiplap_library(dialects/lap)
