find_package(GTest REQUIRED)

add_executable(bucket-planner-test BucketPlannerTest.cpp
               ${PROJECT_SOURCE_DIR}/passes/schedule/BucketPlanner.cpp)
target_link_libraries(bucket-planner-test PRIVATE GTest::gtest_main)
add_test(NAME bucket-planner COMMAND bucket-planner-test)

add_executable(matmul-tasks-test MatmulTasksTest.cpp)
target_link_libraries(matmul-tasks-test PRIVATE GTest::gtest_main)
add_test(NAME matmul-tasks COMMAND matmul-tasks-test)
