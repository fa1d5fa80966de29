# The identities of rows. Only the Python package uses them, so the C++ library builds without xxHash.
# Its header is the system's or else the copy in pyarrow; every release since 0.8 gives the same hashes.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import pyarrow; print(pyarrow.get_include())"
                OUTPUT_VARIABLE pyarrow_headers OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${XXHASH_INCLUDE_DIR}/xxhash.h")
  unset(XXHASH_INCLUDE_DIR CACHE)  # pip removes the environment of an earlier build.
endif()
find_path(XXHASH_INCLUDE_DIR xxhash.h PATHS "${pyarrow_headers}" PATH_SUFFIXES arrow/vendored/xxhash)
if(NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "xxHash's header is missing: install pyarrow with pip, or libxxhash-dev (Debian) or "
                      "xxhash-devel (Fedora).")
endif()

file(GLOB identity_sources CONFIGURE_DEPENDS src/data/identity/*.cpp)
target_sources(roundel PRIVATE ${identity_sources})
# After the standard folders, one of which it may be.
set_source_files_properties(${identity_sources} PROPERTIES COMPILE_OPTIONS "-idirafter${XXHASH_INCLUDE_DIR}")
