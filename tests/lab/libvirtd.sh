#!/bin/sh
# Runs the unpacked libvirtd in new mount, network and cgroup namespaces, so that it sees
# an installation and changes nothing of the machine's. Its sockets appear in $1/run/libvirt.
set -eu
dir=$1 libvirt=$2 qemu=$3
cd "$dir"
mkdir -p etc/libvirt run dev/net
{ cat /etc/passwd; echo 'libvirt-qemu:x:64055:64055::/:/bin/false'; } >etc/passwd
{ cat /etc/group; echo 'libvirt-qemu:x:64055:'; } >etc/group
printf '%s\n' 'auth_unix_ro = "none"' 'auth_unix_rw = "none"' >etc/libvirt/libvirtd.conf
cat >etc/libvirt/qemu.conf <<END
user = "root"
group = "root"
dynamic_ownership = 0
remember_owner = 0
security_driver = "none"
stdio_handler = "file"
namespaces = []
cgroup_controllers = ["cpuacct"]
END

# With no /dev/kvm, the guest is emulated wherever this runs.
for device in null zero urandom random net/tun; do
    touch "dev/$device"
    mount --bind "/dev/$device" "dev/$device"
done
mount --rbind dev /dev
mount -t overlay -o "lowerdir=$dir/etc:/etc" none /etc
mount -t overlay -o "lowerdir=$libvirt/usr:$qemu/usr:/usr" none /usr
mount --bind run /run
for folder in /var/lib /var/log /var/cache; do mount -t tmpfs none $folder; done

# The test's cgroup becomes the root. libvirt ignores a hierarchy that lists no controller.
umount --recursive --lazy /sys/fs/cgroup
mount -t cgroup2 none /sys/fs/cgroup
echo hugetlb >controllers
mount --bind controllers /sys/fs/cgroup/cgroup.controllers

echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
exec libvirtd 2>log
