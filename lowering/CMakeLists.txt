foreach(folder codegen kernels plan module pipeline)
  add_subdirectory(${folder})
endforeach()
