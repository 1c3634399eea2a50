"""An enforcing SELinux policy for a virtual node, which is as small as shows what a node agent gets wrong.

A container reads and writes the kernel's files, and `container_file_t` of its own level. The node may do anything, and
so may a container in every class of object but files.
"""

from .vm import WAIT, VirtualNode

SIDS = """kernel security unlabeled fs file file_labels init any_socket port netif netmsg node igmp_packet icmp_socket
    tcp_socket sysctl_modprobe sysctl sysctl_fs sysctl_kernel sysctl_net sysctl_net_unix sysctl_vm sysctl_dev kmod
    policy scmp_packet devnull""".split()
FILE_CLASSES = "file dir lnk_file chr_file blk_file sock_file fifo_file".split()  # only these can be relabelled
OPEN = "system_u:object_r:open_t:s0"
NODE = "system_u:object_r:node_file_t:s0"
LABELS = {"kernel": "system_u:system_r:node_t:s0", "unlabeled": NODE, "file": NODE}
POLICY = "\n".join([
    "class process", *(f"class {kind}" for kind in FILE_CLASSES), *(f"sid {sid}" for sid in SIDS),
    "class process { transition dyntransition }", *(f"class {kind} {{ read write }}" for kind in FILE_CLASSES),
    "sensitivity s0; dominance { s0 }", *(f"category c{number};" for number in range(1024)), "level s0:c0.c1023;",
    "mlsconstrain file { read write } (t1 != container_t or t2 != container_file_t or h1 dom h2);",
    "policycap nnp_nosuid_transition; attribute any;",
    *(f"type {kind}_t, any;" for kind in ("node", "container", "open", "node_file", "container_file")),
    "allow any any:process *; allow node_t any:file *;", *(f"allow any any:{kind} *;" for kind in FILE_CLASSES[1:]),
    "allow container_t { container_t node_t open_t container_file_t }:file *;",
    "role system_r; role system_r types { node_t container_t };",
    "user system_u roles system_r level s0 range s0 - s0:c0.c1023;",
    *(f"sid {sid} {LABELS.get(sid, OPEN)}" for sid in SIDS),
    *(f"fs_use_xattr {kind} {NODE};" for kind in ("ext4", "xfs")),
    f"fs_use_trans tmpfs {NODE};", *(f"fs_use_trans {kind} {OPEN};" for kind in ("devpts", "devtmpfs", "mqueue")),
    *(f"fs_use_task {kind} {OPEN};" for kind in ("pipefs", "sockfs")),
    *(f"genfscon {kind} / {OPEN}" for kind in "proc sysfs cgroup2 selinuxfs nsfs nfs nfs4 overlay 9p".split()), ""])


def enforce(node: VirtualNode) -> None:
    """For a node with `lsm="selinux"` and its programs, whose runtime has not been started."""
    node.write("/etc/selinux/lab/policy.conf", POLICY)
    node.write("/etc/selinux/config", "SELINUX=enforcing\nSELINUXTYPE=lab\n")
    node.write("/etc/selinux/lab/contexts/lxc_contexts",
               'process = "system_u:system_r:container_t:s0"\nfile = "system_u:object_r:container_file_t:s0"\n')
    node.sh("""cd /etc/selinux/lab; checkpolicy -M -U allow -o policy policy.conf
        mountpoint -q /sys/fs/selinux || mount -t selinuxfs none /sys/fs/selinux
        dd if=policy of=/sys/fs/selinux/load bs=4M; echo 1 >/sys/fs/selinux/enforce
        sed -i '/^sandbox_image/a enable_selinux = true' /etc/containerd/config.toml""", WAIT)
