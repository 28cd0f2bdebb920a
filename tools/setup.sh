# Sourced by the scripts that build. It moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Installs those of the named Debian or Ubuntu packages that are missing. A failure is only a
# warning: the same things may be there by other means, and the build says what it lacks.
install_packages() {
  command -v dpkg-query >/dev/null || return 0
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=1)
  { "${apt[@]}" update && "${apt[@]}" install -y --no-install-recommends "${missing[@]}"; } >/dev/null ||
    echo "Could not install ${missing[*]}; trying without." >&2
}

install_build_packages() {
  # Debian 12's default Boost is too old, and it has 1.81 beside it.
  local boost=
  grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release && boost=1.81
  install_packages g++ cmake ninja-build ccache "libboost$boost-dev" "libboost-context$boost-dev" \
    libfmt-dev libspdlog-dev libssl-dev libucx-dev libcli11-dev nlohmann-json3-dev doctest-dev python3
}

# run_tests DIRECTORY [ctest options]. CTest's own summary counts a skip as a pass, so this adds one
# that does not, leaves the skipped names in DIRECTORY/skipped, and fails if nothing has passed.
run_tests() {
  local directory=$1 status=0 passed
  shift
  rm -f "$directory/results.xml"
  ${ctest_prefix-} ctest --test-dir "$directory" --parallel "$(nproc)" --output-on-failure \
    --no-tests=error --output-junit results.xml "$@" | sed -u '/^[0-9]*% tests passed/d' || status=$?
  with_status() { sed -n "s/.*<testcase name=\"\([^\"]*\)\".* status=\"$1\".*/\1/p" "$directory/results.xml"; }
  with_status notrun >"$directory/skipped"
  passed=$(with_status run | wc -l)
  echo "$passed tests passed, $(wc -l <"$directory/skipped") skipped, $(with_status fail | wc -l) failed"
  ((status == 0 && passed > 0))
}

# build PRESET DIRECTORY [TARGET...]. A directory that is configured already keeps its generator.
build() {
  local preset=$1 directory=$2
  shift 2
  [[ -f $directory/build.ninja || -f $directory/Makefile ]] ||
    cmake --preset "$preset" --fresh --log-level=WARNING >/dev/null
  cmake --build "$directory" --parallel "$(nproc)" --target "${@:-all}"
}
