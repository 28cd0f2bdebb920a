#!/usr/bin/env bash
# two_machines.sh COMMAND...: runs it as ranks 0 and 1, in two network namespaces that have nothing
# but a link to each other. Exit status 77 where namespaces cannot be made.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
if [[ $1 != inside ]]; then
  unshare -rn ip link add near type veth peer name far 2>/dev/null || exit 77
  exec unshare -rn "$0" inside "$@"
fi
shift

unshare -n sleep 300 >&- 2>&- &
far=$!
trap 'kill $(jobs -p) 2>/dev/null' EXIT
while [[ $(readlink /proc/$far/ns/net) == $(readlink /proc/self/ns/net) ]]; do sleep 0.01; done
there=(nsenter -t "$far" -n)
ip link add near type veth peer name far netns $far
ip -batch - <<<$'link set lo up\nlink set near up\naddress add 192.0.2.1/24 dev near\naddress add 192.0.2.11/24 dev near'
ip link add spare type veth
ip -batch - <<<$'link set spare up\naddress add 192.0.2.21/32 dev spare'
"${there[@]}" ip -batch - <<<$'link set lo up\nlink set far up\naddress add 192.0.2.2/24 dev far'

export WORLD_SIZE=2
RANK=1 "${there[@]}" "$@" &
second=$!
RANK=0 "$@"
wait $second
