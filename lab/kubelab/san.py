"""Storage servers in a virtual node's own kernel: an iSCSI target, a Fibre Channel stand-in, and an NFS server."""

from .vm import WAIT, VirtualNode

IQN = "iqn.2003-01.lab.example:disks"
PORTAL = "127.0.0.1:3260"
CHAP = {"node.session.auth.username": "node", "node.session.auth.password": "twelve-letters"}
WWN = "500a0982991b8dc5"
EXPORT = "/var/export"


def serve_iscsi(node: VirtualNode, luns: int) -> None:
    """Blank LUNs from 0 on, which need the login in CHAP. The node's `iscsid` is started too."""
    user, password = CHAP.values()
    node.sh(f"""modprobe -a configfs target_core_file iscsi_target_mod iscsi_tcp sd_mod
        mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        cd /sys/kernel/config/target; group=iscsi/{IQN}/tpgt_1
        mkdir -p iscsi; mkdir -p $group/np/{PORTAL}
        for lun in $(seq 0 {luns - 1}); do
            disk=core/fileio_0/disk$lun; mkdir -p $disk $group/lun/lun_$lun
            printf fd_dev_name=/var/lun$lun,fd_dev_size={32 * 2**20} >$disk/control; echo 1 >$disk/enable
            ln -s $PWD/$disk $group/lun/lun_$lun/disk
        done
        echo 1 >$group/attrib/generate_node_acls; echo 1 >$group/attrib/cache_dynamic_acls
        echo 0 >$group/attrib/demo_mode_write_protect
        printf {user} >$group/auth/userid; printf {password} >$group/auth/password; echo 1 >$group/enable
        mkdir -p /etc/iscsi /run/lock; touch /etc/iscsi/iscsid.conf
        echo InitiatorName=iqn.2003-01.lab.example:node >/etc/iscsi/initiatorname.iscsi""", WAIT)
    node.spawn("iscsid", "/usr/sbin/iscsid", "-f")
    # The kubelet finds a LUN by udev's link. This stands in for udev.
    node.spawn("links", "/bin/sh", "-c", f"""mkdir -p /dev/disk/by-path; while sleep 1; do
        find /dev/disk/by-path -xtype l -delete
        for disk in /sys/class/iscsi_session/*/device/target*/*/block/*; do [ -e $$disk ] || continue
            lun=$${{disk%/block/*}}
            ln -sf /dev/$${{disk##*/}} /dev/disk/by-path/ip-{PORTAL}-iscsi-{IQN}-lun-$${{lun##*:}}
        done; done""")


def iscsi_sessions(node: VirtualNode) -> int:
    return len(node.sh("ls /sys/class/iscsi_session").split())


def present_fc(node: VirtualNode) -> str:
    """A blank SCSI disk, with the link that udev gives LUN 0 of the target WWN. Returns the disk's name."""
    return node.sh(f"""modprobe -a sd_mod; modprobe scsi_debug dev_size_mb=32
        until disk=$(ls /sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/target*/*/block); do sleep 1; done
        mkdir -p /dev/disk/by-path; ln -s /dev/$disk /dev/disk/by-path/pci-0000:41:00.0-fc-0x{WWN}-lun-0
        echo $disk""", WAIT).strip()


def serve_nfs(node: VirtualNode) -> None:
    """Version 4, with EXPORT as its root. `rpc.nfsd 0` ends it, and this starts it again."""
    node.sh(f"""modprobe -a nfsd nfsv4; mkdir -p {EXPORT} /var/lib/nfs/v4recovery
        touch /etc/exports /var/lib/nfs/{{etab,rmtab}}
        mountpoint -q /proc/fs/nfsd || mount -t nfsd none /proc/fs/nfsd
        exportfs -o rw,fsid=0,no_root_squash,no_subtree_check '127.0.0.1:{EXPORT}'
        pgrep -x rpc.mountd || rpc.mountd -N 2 -N 3 >/dev/null 2>&1
        rpc.nfsd -N 3 --grace-time 10 --lease-time 10 1""", WAIT)
