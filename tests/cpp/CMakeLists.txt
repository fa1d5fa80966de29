find_package(GTest)
if(NOT TARGET GTest::gmock_main)
  message(FATAL_ERROR "GoogleTest is missing: install libgmock-dev (Debian) or gmock-devel (Fedora).")
endif()

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(roundel_tests ${test_sources})
target_include_directories(roundel_tests PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(roundel_tests PRIVATE roundel GTest::gmock_main)
target_compile_options(roundel_tests PRIVATE -O1)  # Halves the time that they take to compile.
roundel_warnings(roundel_tests)

include(GoogleTest)
gtest_discover_tests(roundel_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
