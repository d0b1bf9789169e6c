#!/bin/sh
# Rewrites the pins in this folder from pyproject.toml and constraints.in. Needs uv.
set -eu
cd "$(dirname "$0")"
pins() {
    uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
        --constraints constraints.in ../pyproject.toml "$@"
}
pins --output-file runtime.txt > /dev/null # pins that still fit stay as they are
for extra in cuda12 cuda13 dev; do
    pins --constraints runtime.txt --extra "$extra" | grep -vxFf runtime.txt > "$extra.txt"
done
