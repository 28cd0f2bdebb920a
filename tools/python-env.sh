# Sourced after setup.sh. It makes build/python, with PyTorch, pytest and the linters.
install_packages python3-venv python3-dev
if [[ ! -f build/python/complete ]]; then
  python3 -m venv build/python
  build/python/bin/pip install --quiet --no-compile torch==2.11.0 'numpy<2.5' 'nanobind<4' \
    'apache-tvm-ffi<0.2' jsonschema pytest pytest-timeout pytest-xdist ruff==0.6.9 mypy==1.11.2
  touch build/python/complete
fi
