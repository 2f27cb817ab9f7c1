#!/bin/sh
# Exits with 0 and prints the scratch folder once the host is prepared, with 75 until then, and with 1 if that failed.
state=${PODLAUNCH_ROOT:-}/run/podlaunch
if [ -e "$state/failed" ]; then
    cat "$state/failed"
    exit 1
fi
if [ -e "$state/shutting-down" ]; then
    echo "shutting down"
    exit 75
fi
if [ ! -s "$state/ready" ]; then
    cat "$state/doing" 2>/dev/null
    exit 75
fi
cat "$state/warnings" >&2
scratch=$(cat "$state/ready")/$(id -un)
(umask 077 && mkdir -p "$scratch") || exit 1
echo "$scratch"
