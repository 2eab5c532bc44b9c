foreach(folder analysis graph attention layout distributed schedule)
  add_subdirectory(${folder})
endforeach()
