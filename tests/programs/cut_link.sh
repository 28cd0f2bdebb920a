#!/usr/bin/env bash
# cut_link.sh PEERLANE: transfers between two network namespaces, whose link is then cut. Both sides
# must end by themselves, naming the other. Exit status 77 where namespaces cannot be made.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
if [[ ${2-} != inside ]]; then
  unshare -rn ip link add near type veth peer name far 2>/dev/null ||
    { echo "SKIPPED: network namespaces cannot be made" && exit 77; }
  exec unshare -rn "$0" "$1" inside
fi

logs=$(mktemp -d)
unshare -n sleep 300 &
far=$!
trap 'kill $(jobs -p) 2>/dev/null; tail "$logs"/*; rm -r "$logs"' EXIT
while [[ $(readlink /proc/$far/ns/net) == $(readlink /proc/self/ns/net) ]]; do sleep 0.01; done
there() { nsenter -t $far -n "$@"; }
ip link set lo up
ip link add near type veth peer name far netns $far
ip address add 192.0.2.1/24 dev near
ip link set near up
there ip address add 192.0.2.2/24 dev far
there ip link set far up

export PEERLANE_SECRET=between-two-namespaces
bench=(timeout 120 "$1" bench transfer --devices host --tls)
"${bench[@]}" --listen tcp://192.0.2.1:7000 --seconds 0 --sizes "$(printf '8M,%.0s' {1..999})8M" >"$logs/sender" 2>&1 &
sender=$!
there "${bench[@]}" --connect tcp://192.0.2.1:7000 >"$logs/receiver" 2>&1 &
receiver=$!
until grep -q '^transfer .* tcp .* 0$' "$logs/sender"; do
  kill -0 $sender
  sleep 0.05
done

ip link set near down
for side in $sender $receiver; do
  status=0
  wait "$side" || status=$?
  ((status == 1))
done
grep -q "'receiver' was lost" "$logs/sender"
grep -q "'sender' was lost" "$logs/receiver"
