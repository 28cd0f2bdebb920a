#include "tests/support/runner.hpp"

int main(int argc, char** argv) { return test::run_cases(argc, argv); }
