#!/bin/sh
# `jaxrig` in the image. Compose cannot know the host user's id, so it starts this as root, and
# this becomes the owner of the checkout before jaxrig runs.
set -eu
if [ "$(id -u)" = 0 ] && [ -d /workspace/examples ]; then
    uid=$(stat -c %u /workspace/examples)
    gid=$(stat -c %g /workspace/examples)
    # Docker creates a missing mount folder as root.
    find /workspace/outputs /workspace/.cache /workspace/presets -maxdepth 0 -uid 0 \
        -exec chown "$uid:$gid" {} + 2>/dev/null || true
    exec setpriv --reuid "$uid" --regid "$gid" --clear-groups /opt/venv/bin/jaxrig "$@"
fi
exec /opt/venv/bin/jaxrig "$@"
