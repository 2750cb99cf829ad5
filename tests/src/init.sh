#!/bin/busybox sh
# A guest's init. It runs the scenarios and powers off.
/bin/busybox --install -s /bin
export PATH=/bin
chmod 755 /
mkdir -p /dev /proc /sys /tmp
mount -t devtmpfs none /dev
mount -t proc none /proc
mount -t sysfs none /sys
mount -t cgroup2 none /sys/fs/cgroup
[ -d /modules ] && for module in /modules/*; do insmod "$module"; done
ip link set lo up
echo "Linux $(uname -rm)"
scenario SCENARIOS
# The kernel frees what an agent leaves behind a moment after it has gone.
sleep 0.3
echo "tainted: $(cat /proc/sys/kernel/tainted)"
echo "the end"
poweroff -f
