#!/usr/bin/env bash
# Install cpprb, which the tests and benchmarks compare with: tests/support/install_cpprb.sh PYTHON
# It has no wheels for this Python, and its generated C++ names a field that NumPy 2 has moved. It needs g++.
set -euo pipefail
source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
"$1" -m pip download --quiet --no-deps --no-binary cpprb --dest "$source" cpprb==11.0.0
tar -xzf "$source"/cpprb-*.tar.gz -C "$source" --strip-components 1
sed -i.old 's/__pyx_v_d->subarray/PyDataType_SUBARRAY(__pyx_v_d)/' "$source"/cpprb/*.cpp
"$1" -m pip install --quiet --no-deps "$source"
