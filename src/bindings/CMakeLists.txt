find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN roundel ${binding_sources})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE roundel ${CMAKE_DL_LIBS})
# A static libcrypto, as in release wheels, then neither replaces nor calls into another one in the process.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
roundel_warnings(_core)
install(TARGETS _core LIBRARY DESTINATION roundel COMPONENT python)
