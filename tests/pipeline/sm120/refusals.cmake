# Compiles SOURCE once, for the sake of time. Its errors must be exactly those that its comments
# announce, so each mistake is refused with its sentence, and with nothing else to read.
set(ENV{LC_ALL} C)
execute_process(COMMAND "${COMPILER}" -std=c++20 -fsyntax-only "-I${INCLUDE}" -x c++ "${SOURCE}"
                OUTPUT_VARIABLE log ERROR_VARIABLE log)
file(STRINGS "${SOURCE}" sentences REGEX "// Refused: ")
foreach(sentence IN LISTS sentences)
  string(REGEX REPLACE ".*// Refused: " "" sentence "${sentence}")
  if(NOT log MATCHES "error: static.assert[^\n]*${sentence}")
    message(FATAL_ERROR "Nothing is refused with '${sentence}':\n${log}")
  endif()
endforeach()
string(REGEX MATCHALL "error: " errors "${log}")
list(LENGTH errors found)
list(LENGTH sentences expected)
if(NOT found EQUAL expected)
  message(FATAL_ERROR "${expected} mistakes give ${found} errors:\n${log}")
endif()
