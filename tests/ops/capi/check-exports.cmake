# The library must export the functions of its header, and nothing else.
execute_process(COMMAND "${NM}" --dynamic --defined-only "${LIBRARY}"
                OUTPUT_VARIABLE exported COMMAND_ERROR_IS_FATAL ANY)
# Absolute symbols name the versions.
string(REGEX MATCHALL " [B-Za-z] [^@\n]+" exported "${exported}")
list(TRANSFORM exported REPLACE "^ . " "")

file(READ "${HEADER}" declared)
string(REGEX REPLACE "//[^\n]*" "" declared "${declared}")
string(REGEX MATCHALL "tilepipe_[a-z_]+\\(" declared "${declared}")
list(TRANSFORM declared REPLACE "\\($" "")

list(SORT exported)
list(SORT declared)
if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "the header declares ${declared}\nthe library exports ${exported}")
endif()
