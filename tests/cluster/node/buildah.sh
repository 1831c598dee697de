#!/bin/bash
# Usage: buildah.sh BUILDAH ARGUMENTS...
# Runs buildah from the checkout's root, as the first process of new namespaces, so that the caches it
# keeps outside its storage folder do not stay on the machine.
set -euo pipefail
if [[ $$ != 1 ]]; then
  echo "This script rearranges mounts. Only scripts/test-cluster may start it." >&2
  exit 1
fi
mount -t tmpfs tmpfs /var/lib
mount -t tmpfs tmpfs /var/cache
mount -t tmpfs tmpfs /run/lock
# The checkout may lie under one of those.
mkdir -p "$PWD"
mount --no-canonicalize --rbind . "$PWD"
cd "$PWD"
exec "$@"
