# Installs the core as the CMake package `roundel`, with the target roundel::roundel.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/roundel)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/roundelConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS roundel EXPORT roundelTargets COMPONENT core)
install(DIRECTORY include/roundel TYPE INCLUDE COMPONENT core)
install(EXPORT roundelTargets NAMESPACE roundel:: DESTINATION ${package_dir} COMPONENT core)
install(FILES cmake/roundelConfig.cmake ${PROJECT_BINARY_DIR}/roundelConfigVersion.cmake
        DESTINATION ${package_dir} COMPONENT core)
