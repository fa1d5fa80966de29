include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(OpenSSL COMPONENTS SSL Crypto)
include(${CMAKE_CURRENT_LIST_DIR}/roundelTargets.cmake)
