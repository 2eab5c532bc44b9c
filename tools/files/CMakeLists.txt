# The compiler has no exceptions and shiplap-run no LLVM, so this uses neither.
add_library(shiplap-files OBJECT Input.cpp Output.cpp)
