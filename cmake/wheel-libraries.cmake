# Part of a wheel's install: copies the shared libraries that ${binaries} need and that a system may
# lack. Debian's static ones cannot go into a shared library. A wheel cannot hold links, so each goes
# under the name that it is loaded by.
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${binaries} RESOLVED_DEPENDENCIES_VAR needed
     PRE_INCLUDE_REGEXES "^lib(absl_|boost_|csv)" PRE_EXCLUDE_REGEXES ".")
foreach(path IN LISTS needed)
  get_filename_component(name "${path}" NAME)
  file(REAL_PATH "${path}" file)
  file(INSTALL "${file}" DESTINATION "${CMAKE_INSTALL_PREFIX}/tilepipe/lib" RENAME "${name}")
endforeach()
