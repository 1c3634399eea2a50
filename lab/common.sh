# Sourced by the project's commands: where things are, becoming root, and building keelet.
# shellcheck shell=bash
set -euo pipefail
root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
export KUBELAB_TOOLS=${KUBELAB_TOOLS:-/opt/kubelab}
export PYTHONPATH=$root/lab PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1
tools=$KUBELAB_TOOLS
python=$tools/python/bin/python
# Each release of Kubernetes but the usual one has a directory of programs of its own.
export KUBELAB_BIN=$tools/bin${KUBELAB_KUBERNETES:+-$KUBELAB_KUBERNETES}
[ -z "${KUBELAB_AGENT:-}" ] || KUBELAB_AGENT=$(realpath -se "$KUBELAB_AGENT")

say() { echo "==> $*" >&2; }
die() { echo "${0##*/}: $*" >&2 && exit 1; }
usage() { sed -n '2,/^source/s/^# //p' "$0" && exit; }

# Replaces this process with the command, run as root with the lab's settings.
exec_as_root() {
  [ "$EUID" != 0 ] || exec "$@"
  command -v sudo >/dev/null || die "this needs root, and there is no sudo"
  local name settings=("PATH=$PATH:/usr/sbin:/sbin")
  for name in "${!KUBELAB_@}" "${!PYTHON@}" "${!INSTA_@}" "${!UPDATE_@}"; do settings+=("$name=${!name}"); done
  exec sudo --preserve-env=http_proxy,https_proxy,no_proxy env "${settings[@]}" "$@"
}

# Puts a Rust that is new enough on PATH. The user's default toolchain and shell profile stay as they are.
need_rust() {
  local wanted found
  PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
  found=$(cargo --version 2>/dev/null | cut -d' ' -f2) || true
  if printf '%s\n' "$wanted" "$found" | sort --check=quiet --version-sort; then return; fi
  say "Installing Rust $wanted"
  command -v rustup >/dev/null ||
    curl --proto =https -fsS https://sh.rustup.rs | sh -s -- -y -q --no-modify-path --default-toolchain none
  rustup toolchain install "$wanted" --profile minimal --component clippy,rustfmt
  PATH=$(dirname "$(rustup which --toolchain "$wanted" cargo)"):$PATH
  export RUSTUP_TOOLCHAIN=$wanted
}

# Installs the packages, if the program is missing.
need_program() {
  command -v "$1" >/dev/null || (exec_as_root sh -c "apt-get update -qq && apt-get install -y -qq ${*:2}") >&2
}

machine_of() {
  case $1 in
    amd64) echo x86_64 ;;
    arm64) echo aarch64 ;;
    *) die "$1 is not an architecture: amd64 and arm64 are" ;;
  esac
}

# Installs the lab, then builds the `debug`, `release` or `static` agent, unless KUBELAB_AGENT names one already.
need_agent() {
  "$root/lab/setup"
  [ -z "${KUBELAB_AGENT:-}" ] || return 0
  if [ "$1" = static ]; then
    KUBELAB_AGENT=$("$root/packaging/compile")/keelet
    export KUBELAB_AGENT
    return
  fi
  need_rust
  say "Building keelet ($1)"
  # With every target, dependencies get the features that `cargo test` gives them, and are compiled once.
  local how=(--workspace --all-targets)
  [ "$1" = debug ] || how=(--release --package keelet --package keeletctl)
  (cd "$root" && cargo build --locked "${how[@]}")
  KUBELAB_AGENT=$(cd "$root" && realpath "${CARGO_TARGET_DIR:-target}/$1/keelet")
  export KUBELAB_AGENT
}
