# cmake -P cmake/check-snippets.cmake
# A code block in the docs that follows `<!-- from FILE -->` must stand in that file, which the build
# compiles. White space may differ, and a line `// ...` skips ahead.
cmake_minimum_required(VERSION 3.22)
get_filename_component(root "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)

# Semicolons and square brackets would upset CMake's lists.
function(read_squeezed path result)
  file(READ "${path}" text)
  string(REGEX REPLACE "[ \n]+" "" text "${text}")
  string(REPLACE ";" "@end" text "${text}")
  string(REPLACE "[" "@open" text "${text}")
  string(REPLACE "]" "@close" text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

file(GLOB pages "${root}/README.md" "${root}/docs/*.md" "${root}/docs/how-to/*.md")
foreach(page IN LISTS pages)
  read_squeezed("${page}" text)
  string(REGEX MATCHALL "<!--from[^>]+-->```cpp[^`]*```" snippets "${text}")
  foreach(snippet IN LISTS snippets)
    string(REGEX MATCH "^<!--from([^>]+)-->```cpp([^`]*)```" matched "${snippet}")
    set(file "${CMAKE_MATCH_1}")
    string(REPLACE "//..." ";" pieces "${CMAKE_MATCH_2}")
    read_squeezed("${root}/${file}" source)
    foreach(piece IN LISTS pieces)
      string(FIND "${source}" "${piece}" at)
      if(at EQUAL -1)
        message(SEND_ERROR "${page}: ${file} no longer has ${piece}")
      endif()
    endforeach()
  endforeach()
endforeach()
