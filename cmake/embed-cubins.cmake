# cmake -DSTEM=path/name -P embed-cubins.cmake
# Writes STEM.inc, which defines kPlain and kProbed from STEM.cubin and, if it is there,
# STEM.probed.cubin.
set(text "")
foreach(pair "kPlain;cubin" "kProbed;probed.cubin")
  list(GET pair 0 name)
  list(GET pair 1 extension)
  if(EXISTS "${STEM}.${extension}")
    file(READ "${STEM}.${extension}" hex HEX)
    string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
    string(APPEND text "constexpr unsigned char ${name}[] = {${bytes}};\n")
  else()
    string(APPEND text "constexpr std::span<const unsigned char> ${name};\n")
  endif()
endforeach()
file(WRITE "${STEM}.inc" "${text}")
