# Runs as PID 1 of a new node: gives it its own /var, /etc, /run and cgroups, then becomes its init.
set -eu
hostname "$NODE"

mount -o loop,noatime "$DIR/disk" /var
mkdir -p /var/{lib,log,tmp}
ln -sfn /run /var/run
copy_on_write() {
  mkdir -p "/var/.$1"/{upper,work}
  mount -t overlay overlay -o "lowerdir=/$1,upperdir=/var/.$1/upper,workdir=/var/.$1/work" "/$1"
}
copy_on_write etc
if [ ! -e /var/.etc/cleared ]; then # the host may be a node itself; after a reboot, these are the node's own
  rm -rf /etc/{cdi,cni,containerd,crio,docker,keelet,kubernetes,nri}
  touch /var/.etc/cleared
fi
mount -t tmpfs -o mode=755 tmpfs /run
echo "$NODE" >/etc/hostname
echo "$DIR" | md5sum | cut -c-32 >/etc/machine-id

umount -R /sys
mount -t sysfs -o ro sysfs /sys
if [ -z "$HIERARCHIES" ]; then
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/lab
  for directory in /sys/fs/cgroup{,/lab}; do
    sed -E 's/[^ ]+/+&/g' "$directory/cgroup.controllers" >"$directory/cgroup.subtree_control"
  done
else
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
fi
for name in $HIERARCHIES; do
  mkdir "/sys/fs/cgroup/$name"
  case $name in
    unified) mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified ;;
    systemd) mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd ;;
    *) mount -t cgroup -o "$name" cgroup "/sys/fs/cgroup/$name" ;;
  esac
  [[ $name != *,* ]] || for controller in ${name//,/ }; do ln -s "$name" "/sys/fs/cgroup/$controller"; done
done

# Settings of the whole kernel stay the host's. The ones that a kubelet sets are copies.
for tree in fs kernel vm; do mount --bind -o ro "/proc/sys/$tree" "/proc/sys/$tree"; done
for key in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_max{keys,bytes}; do
  cat "/proc/sys/$key" >"/run/.${key##*/}"
  mount --bind "/run/.${key##*/}" "/proc/sys/$key"
done
mount --bind "$DIR/boot_id" /proc/sys/kernel/random/boot_id
if [ "$(wc -l </proc/swaps)" -gt 1 ]; then # the host's swap would keep an agent from starting
  head -n 1 /proc/swaps >/run/.swaps
  mount --bind /run/.swaps /proc/swaps
fi

# For a systemd node: a /usr to install packages in, D-Bus, and none of the host's own services.
if [[ $1 == */systemd ]]; then
  copy_on_write usr
  mount -t tmpfs tmpfs /etc/systemd/system
  [ ! -d /lib/systemd/system-generators ] || mount -t tmpfs tmpfs /lib/systemd/system-generators
  printf '[Unit]\nDefaultDependencies=no\nWants=dbus.service\n' >/etc/systemd/system/lab.target
  for target in sysinit basic; do
    printf '[Unit]\nDefaultDependencies=no\n' >"/etc/systemd/system/$target.target"
    [ ! -d "/lib/systemd/system/$target.target.wants" ] || mount -t tmpfs tmpfs "/lib/systemd/system/$target.target.wants"
  done
  mount -t tmpfs tmpfs /lib/systemd/system/sockets.target.wants
fi

mount --make-rshared /
touch "$DIR/booted"
exec "$@"
