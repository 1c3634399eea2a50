# Sourced by the setup scripts: the places that programs come from.
# shellcheck shell=bash disable=SC2154
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 # or apt may restart the host's services
arch=$(dpkg --print-architecture)
umask 022
mkdir -p "$tools"
exec {lock}>"$tools/lock"
flock "$lock"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Installs those of the host's packages that are missing. Nothing is upgraded by name, or removed.
install_packages() {
  local package missing=()
  for package; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ "${#missing[@]}" != 0 ] || return 0
  say "Installing ${missing[*]}"
  update_apt
  apt-get install -y -qq --no-install-recommends --no-remove "${missing[@]}" >/dev/null
}

update_apt() { [ -e "$scratch/updated" ] || { apt-get update -qq && touch "$scratch/updated"; }; }

# Sets `suite` to apt's options for a Debian suite, with lists of its own. Fails on other distributions.
use_suite() {
  local mirror state=$scratch/apt-$1
  update_apt || return
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  [ -n "$mirror" ] || return
  suite=(-qq -oDir::Etc::SourceList="$state/sources.list" -oDir::Etc::SourceParts=/nonexistent
    -oDir::State::Lists="$state/lists" -oDir::Cache="$state/cache" -oAPT::Sandbox::User=root)
  [ ! -d "$state" ] || return 0
  mkdir -p "$state"/{lists/partial,cache/archives/partial}
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$state/sources.list"
  apt-get "${suite[@]}" update
}

# unpack FOLDER PACKAGE [SUITE]: a package's files, from the host's own suite or another, without installing it.
unpack() (
  suite=(-qq -oAPT::Sandbox::User=root)
  if [ -n "${3:-}" ]; then use_suite "$3"; else update_apt; fi &&
    cd "$(mktemp -dp "$scratch")" && apt-get "${suite[@]}" download "$2${3:+/$3}" && dpkg -x ./*.deb "$1"
)

# download FOLDER URL SUMS_URL: a release's file, unpacked if it is an archive, once its SHA-256 is the published one.
download() {
  local name=${2##*/} sum
  say "Downloading $2"
  curl -fL --retry 3 --progress-bar -o "$scratch/$name" "$2" || return
  sum=$(curl -fsSL --retry 3 "$3" | awk -v name="$name" '$2 == name || (NF == 1 && NR == 1) { print $1 }') || return
  [ "$(sha256sum <"$scratch/$name")" = "$sum  -" ] || die "$2 does not match the checksum in $3"
  mkdir -p "$1"
  case $name in
    *.tar.gz | *.tgz) tar -xzf "$scratch/$name" --no-same-owner -C "$1" ;;
    *) install "$scratch/$name" "$1/${name%."$arch"}" ;;
  esac
}

# from_conda FOLDER PACKAGE...: fails where there is no micromamba.
from_conda() {
  command -v micromamba >/dev/null || return
  say "Installing ${*:2} from conda-forge"
  micromamba "$([ -d "$1/conda-meta" ] && echo install || echo create)" -y -q -p "$1" -c conda-forge "${@:2}"
}
