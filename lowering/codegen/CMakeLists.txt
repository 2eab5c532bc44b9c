shiplap_library(dialects/plan)
