# Sourced by build-deb and build-rpm: their arguments, and the files that both packages have.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
binaries=${1:-$here/../target/release}
output=${2:-$here/../target}
for name in keelet keeletctl; do
  [ -x "$binaries/$name" ] || { echo "${0##*/}: no $binaries/$name; run cargo build --release first" >&2 && exit 1; }
done
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$here/../Cargo.toml" | tr - '~')
# The ELF header's e_machine.
case $(od -An -j18 -N2 -tu2 "$binaries/keelet" | tr -d ' ') in
  62) arch=amd64 machine=x86_64 ;;
  183) arch=arm64 machine=aarch64 ;;
  *) arch=$(dpkg --print-architecture) machine=$(uname -m) ;;
esac
# Empty for static binaries.
glibc=$(grep -aohE 'GLIBC_2\.[0-9]+' "$binaries"/{keelet,keeletctl} | sort -V | tail -n 1) || true
mkdir -p "$output"
output=$(realpath "$output")

umask 022
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tree=$scratch/tree

# stage ZSH_DIRECTORY. For binaries of another architecture, KEELETCTL names a keeletctl that runs here.
stage() {
  install -D -t "$tree/usr/bin" "$binaries"/{keelet,keeletctl}
  ln -s keeletctl "$tree/usr/bin/kubectl-keelet"
  install -D -t "$tree/usr/sbin" "$here/keelet-switch"
  install -D -m 644 -t "$tree/usr/lib/systemd/system" "$here/keelet.service"
  install -D -m 644 -t "$tree/usr/share/doc/keelet" "$here/../docs/switching.md"
  install -m 644 "$here/../LICENSE" "$tree/usr/share/doc/keelet/copyright"
  for place in bash:bash-completion/completions/keeletctl "zsh:zsh/$1/_keeletctl" \
    fish:fish/vendor_completions.d/keeletctl.fish; do
    "${KEELETCTL:-$binaries/keeletctl}" completions "${place%:*}" |
      install -D -m 644 /dev/stdin "$tree/usr/share/${place#*:}"
  done
}
