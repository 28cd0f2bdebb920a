#!/usr/bin/env bash
# runner_test.sh PEERS: neither a filter that selects nothing nor a skipped case passes.
set -u
expect() {
  local wanted=$1 status=0
  shift
  "$@" || status=$?
  ((status == wanted)) || { echo "FAILED: exit status $status in place of $wanted from: $*" && exit 1; }
}
expect 0 "$1" host,host --test-case='bad names*'
expect 1 "$1" host,host --test-case='no such case'
expect 1 "$1" host,host --test-case='bad names*,no such case'
expect 1 "$1" host,host --test-case='bad names*' --source-file='*connections_test*,*no_such_file*'
expect 77 env PEERLANE_TEST_ROUTE=tcp "$1" host,host --test-case='*middle of a TLS transfer'
