#!/usr/bin/env bash
# Installs the servers that the tests talk to into .servers/. Safe to run again.
# A missing installer skips its server, and that store's tests, unless CI=true.
set -euo pipefail

MINIO=2025.01.20.14.49.07
AZURITE=3.37.0
GCS_EMULATOR=2026.7.19

root="$(cd "$(dirname "$0")/.." && pwd)"
servers="$root/.servers"

install_minio() {
    micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
        "minio-server=$MINIO"
}

install_azurite() {
    npm install --prefix "$1" --silent --no-audit --no-fund --ignore-scripts "azurite@$AZURITE"
}

# In an environment of its own, so that its requirements cannot move those of the drivers.
install_gcs() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check "gcp-storage-emulator==$GCS_EMULATOR"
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
