foreach(folder analysis graph attention layout distributed schedule memory)
  add_subdirectory(${folder})
endforeach()
