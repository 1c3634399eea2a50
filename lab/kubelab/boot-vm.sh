# Runs in a virtual node's initramfs: lays the node's disk over the host's root, then becomes systemd.
set -eu
mkdir -p /dev /proc /disk /new
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
swapon /dev/vdb
ip link set lo up
ip link set eth0 up
ip addr add "$IP/24" dev eth0
ip route add default via "$HUB"
sysctl -qw net.ipv4.ip_forward=1

mount -t ext4 -o noatime /dev/vda /disk
mkdir -p /disk/lib /disk/log /disk/tmp /disk/.root/upper /disk/.root/work
ln -sfn /run /disk/run
mount -t overlay -o lowerdir=/host,upperdir=/disk/.root/upper,workdir=/disk/.root/work overlay /new
cd /new
mount --move /disk var
mount -t tmpfs -o mode=755 tmpfs run
mkdir -p run/lab usr/lib/modules
mount -t 9p -o trans=virtio logs run/lab
mount --bind "/host$TOOLS/vm/usr/lib/modules" usr/lib/modules
rm -f .dockerenv etc/hostname etc/machine-id
if [ ! -e var/.root/cleared ]; then # the host may be a node itself; after a reboot, these are the node's own
  rm -rf etc/cdi etc/cni etc/containerd etc/crio etc/kubernetes etc/nri
  touch var/.root/cleared
fi
echo "$NODE" >etc/hostname
echo "$NODE" | md5sum | cut -c-32 >etc/machine-id

# D-Bus, logind and the lab's way in, and none of the host's own services.
for directory in etc/systemd/system lib/systemd/system-generators lib/systemd/system/sysinit.target.wants \
  lib/systemd/system/sockets.target.wants; do
  [ ! -d $directory ] || mount -t tmpfs tmpfs $directory
done
cd etc/systemd/system
ln -s /dev/null modprobe@.service
for target in sysinit basic; do printf '[Unit]\nDefaultDependencies=no\n' >$target.target; done
printf '[Unit]\nWants=dbus.service systemd-logind.service shell.service\n' >lab.target
printf '[Unit]\nAfter=systemd-logind.service\n[Service]\nExecStart=%s nc -ll -p 23 -e /bin/bash\n' \
  "$TOOLS/bin/busybox" >shell.service

umount /proc
mount --move /dev /new/dev
exec switch_root /new /lib/systemd/systemd --unit=lab.target
