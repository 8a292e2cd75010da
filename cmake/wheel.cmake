# What a wheel holds besides its Python: the C library, the binding and the command.

# An sdist has the Python project at its top.
find_path(TILEPIPE_BINDING_DIR binding.cc PATHS python/binding binding NO_DEFAULT_PATH REQUIRED)
add_subdirectory("${TILEPIPE_BINDING_DIR}" binding)

# tilepipe_put_in_wheel(<target> <its folder> <the way from there to tilepipe/lib>)
function(tilepipe_put_in_wheel target folder libraries)
  # An RPATH, unlike a RUNPATH, also serves the libraries that these libraries need in turn.
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/${libraries}")
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags LINKER:--as-needed)
  install(TARGETS ${target} DESTINATION "tilepipe/${folder}" COMPONENT python)
  install(CODE "list(APPEND binaries \"$<TARGET_FILE:${target}>\")" COMPONENT python)
endfunction()

tilepipe_put_in_wheel(tilepipe_c lib .)
if(TILEPIPE_COMMAND)
  tilepipe_put_in_wheel(tilepipe bin ../lib)
  find_file(TILEPIPE_LGPL LGPL-2.1 PATHS /usr/share/common-licenses)
  if(TILEPIPE_LGPL)
    install(FILES "${TILEPIPE_LGPL}" DESTINATION tilepipe/lib RENAME libcsv.LICENSE COMPONENT python)
  endif()
  if(TILEPIPE_STAND_INS)
    tilepipe_put_in_wheel(tilepipe_stand_in "lib/${TILEPIPE_STAND_IN_FOLDER}" ../..)
    list(REMOVE_ITEM TILEPIPE_STAND_INS tilepipe_stand_in)
    install(TARGETS ${TILEPIPE_STAND_INS} DESTINATION "tilepipe/lib/${TILEPIPE_STAND_IN_FOLDER}"
            COMPONENT python)
  endif()
endif()
install(SCRIPT cmake/wheel-libraries.cmake COMPONENT python)
