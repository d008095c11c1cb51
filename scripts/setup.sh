# shellcheck shell=bash
# Sourced by the other scripts: moves to the top of the checkout, and installs what is missing on a Debian machine.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# need FILE=PACKAGE...: installs the package of each file that does not exist.
need() {
    local pair missing=()
    for pair in "$@"; do
        [[ -e ${pair%=*} ]] || missing+=("${pair#*=}")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}" >&2
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Debian's own cargo is older than the project needs.
cargo_is_recent() {
    local minor
    minor=$(cargo --version 2>/dev/null | cut -d. -f2) && ((minor >= 95))
}

need_toolchain() {
    need /usr/bin/gcc=gcc /usr/include/stdio.h=libc6-dev /etc/ssl/certs/ca-certificates.crt=ca-certificates
    cargo_is_recent && return
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    cargo_is_recent && return
    if command -v rustup >/dev/null; then
        rustup toolchain install stable --profile minimal
        export RUSTUP_TOOLCHAIN=stable
    else
        need /usr/bin/curl=curl
        echo "Installing Rust with rustup" >&2
        curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --profile minimal
    fi
    hash -r
}
