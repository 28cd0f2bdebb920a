# Sourced after setup.sh. It makes build/python, with PyTorch, pytest and the linters.
install_packages python3-venv python3-dev
test_packages=(expecttest jsonschema pytest pytest-timeout pytest-xdist)
if [[ $(cat build/python/complete 2>/dev/null) != "${test_packages[*]}" ]]; then
  python3 -m venv build/python
  build/python/bin/pip install --quiet --no-compile torch==2.11.0 'numpy<2.5' 'nanobind<4' \
    'apache-tvm-ffi<0.2' "${test_packages[@]}" ruff==0.6.9 mypy==1.11.2
  echo "${test_packages[*]}" >build/python/complete
fi

# test_package VENV [pytest options]: installs the package there with pip, and runs its tests.
test_package() {
  local venv=$1
  shift
  # With the compiler and flags of `build`, and beside it, ccache has the library already.
  setting() { sed -n "s/^$1:[A-Z]*=//p" build/CMakeCache.txt; }
  CXX=$(setting CMAKE_CXX_COMPILER) "$venv/bin/pip" install --quiet --force-reinstall \
    --config-settings=build-dir=build-python \
    --config-settings=cmake.define.PEERLANE_WERROR="$(setting PEERLANE_WERROR)" .
  unset PYTHONDONTWRITEBYTECODE  # Else each process of the tests compiles PyTorch anew.
  PEERLANE_PROGRAM=$PWD/build/peerlane PEERLANE_CACHE_DIR=$PWD/build-python/cache \
    "$venv/bin/pytest" -p no:cacheprovider --numprocesses=2 "$@"
}
