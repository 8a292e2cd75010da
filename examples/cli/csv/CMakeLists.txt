# The command's files of shapes and of results. libcsv is LGPL, so it is linked as a shared library,
# which the card bundle takes along.
find_path(TILEPIPE_CSV_DIR csv.h REQUIRED)
find_library(TILEPIPE_CSV_LIBRARY csv REQUIRED)
add_library(tilepipe_csv STATIC results.cc sheet.cc)
tilepipe_own_target(tilepipe_csv)
target_include_directories(tilepipe_csv SYSTEM PRIVATE "${TILEPIPE_CSV_DIR}")
target_link_libraries(tilepipe_csv PUBLIC tilepipe_timing PRIVATE "${TILEPIPE_CSV_LIBRARY}")
tilepipe_unite(tilepipe_csv csv ".")
