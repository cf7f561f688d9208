#!/usr/bin/env bash
# Installs the servers that the tests talk to into .servers/. Safe to run again.
# With the argument `ecosystem`, also those that only `make test-ecosystem` needs.
# A missing installer skips its server, and that store's tests, unless CI=true.
set -euo pipefail

MINIO=2025.01.20.14.49.07
AZURITE=3.37.0
GCS_EMULATOR=2026.7.19
RCLONE=1.73.3
SEAWEEDFS=4.18
MOTO=5.2.7

root="$(cd "$(dirname "$0")/.." && pwd)"
servers="$root/.servers"

from_conda_forge() {
    micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "$2"
}

# In an environment of its own, so that its requirements cannot move those of the drivers.
from_pypi() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check "$2"
}

install_minio() { from_conda_forge "$1" "minio-server=$MINIO"; }
install_rclone() { from_conda_forge "$1" "rclone=$RCLONE"; }
install_seaweedfs() { from_conda_forge "$1" "seaweedfs=$SEAWEEDFS"; }
install_gcs() { from_pypi "$1" "gcp-storage-emulator==$GCS_EMULATOR"; }
install_moto() { from_pypi "$1" "moto[server,s3]==$MOTO"; }

install_azurite() {
    npm install --prefix "$1" --silent --no-audit --no-fund --ignore-scripts "azurite@$AZURITE"
}

# ensure NAME VERSION INSTALLER. The stamp comes last, so a cut-off install is done again.
ensure() {
    local folder="$servers/$1"
    if [ "$(cat "$folder/.version" 2>/dev/null)" = "$2" ]; then
        return
    fi
    if ! command -v "$3" >/dev/null; then
        echo "$3 is missing, so the $1 server is not installed and its tests are skipped" >&2
        [ "${CI:-}" != true ]
        return
    fi
    echo "Installing $1 $2"
    rm -rf "$folder"
    mkdir -p "$servers"
    "install_$1" "$folder"
    echo "$2" >"$folder/.version"
}

ensure minio "$MINIO" micromamba
ensure azurite "$AZURITE" npm
ensure gcs "$GCS_EMULATOR" "${PYTHON:-python3}"
ensure rclone "$RCLONE" micromamba
if [ "${1:-}" = ecosystem ]; then
    ensure moto "$MOTO" "${PYTHON:-python3}"
    ensure seaweedfs "$SEAWEEDFS" micromamba
fi
