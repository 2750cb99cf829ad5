#!/bin/busybox sh
# As a guest's first process this boots systemd, which runs it again as the test.
export PATH=/bin

if [ "$1" != check ]; then
    /bin/busybox --install -s /bin
    cat >/lib/systemd/system/check.service <<END
[Service]
ExecStart=/init check
ExecStopPost=/bin/echo the end
StandardOutput=tty
END
    # A service's mount namespace cannot be made from the initramfs itself.
    mkdir /new && mount -t tmpfs -o mode=755 none /new
    cp -a /bin /etc /init /lib /lib64 /usr /new
    cd /new && mkdir -p dev proc run sys tmp var/tmp && touch etc/os-release
    exec switch_root /new /lib/systemd/systemd --unit=check.service
fi

set -e
trap 'cat /run/log.txt' EXIT
dropins=/etc/systemd/system/cgmeter.service.d
mkdir -p $dropins
printf '[Service]\nStandardOutput=append:/run/log.txt\n' >$dropins/log.conf
printf 'CGMETER_EVENT=cpu-clock\nCGMETER_INTERVAL=200ms\n' >/etc/cgmeter/environment

# A busy process with a name of its own, and a user who is not root.
printf '#!/bin/sh\nwhile usleep 100000; do :; done\n' >/bin/xyzzy-plugh
chmod +x /bin/xyzzy-plugh
why='/usr/bin/cgmeter why check --from :9464 --duration 1h --format json'
printf '[Service]\nType=oneshot\nDynamicUser=yes\nExecStart=%s\nStandardOutput=file:%s\n' \
    "$why" /run/stranger.txt >/etc/systemd/system/stranger.service

only_root_gets_processes() {
    xyzzy-plugh &
    until $why | grep -q '"comm":"xyzzy-plugh"'; do sleep 0.5; done
    kill $!
    systemctl start stranger
    grep -q '"processes":null.*were withheld' /run/stranger.txt
    for route in history history/v1; do
        wget -qO- http://127.0.0.1:9464/$route | gunzip >>/run/stranger.txt
    done
    if grep -q xyzzy /run/stranger.txt; then exit 1; fi
}

# The agent must count this very service, with just these capabilities, and stop cleanly. The second
# argument is a further check to make while it runs.
check() {
    systemctl daemon-reload
    systemctl start cgmeter
    until wget -qO- http://127.0.0.1:9464/metrics 2>/dev/null |
        grep 'cgmeter_perf_events_total.*cgmeter_workload_name="check"'; do
        systemctl is-active --quiet cgmeter
        sleep 0.5
    done
    status=/proc/$(systemctl show --value -p MainPID cgmeter)/status
    grep "^CapEff:.$1" "$status"
    grep '^Seccomp:.2' "$status"
    grep '^Uid:.[1-9]' "$status"
    $2
    systemctl stop cgmeter
    if systemctl is-failed --quiet cgmeter; then exit 1; fi
}

echo 2 >/proc/sys/kernel/perf_event_paranoid
check 000000c000000000 only_root_gets_processes

# The drop-in that docs/deploy.md gives for Debian's default.
echo 3 >/proc/sys/kernel/perf_event_paranoid
printf '[Service]\nAmbientCapabilities=%s\nCapabilityBoundingSet=%s\n' \
    CAP_SYS_ADMIN CAP_SYS_ADMIN >$dropins/admin.conf
# The agent also starts if the token is gone, and warns of that.
rm /etc/cgmeter/token
check 000000c000200000

# Both runs are in the recording, which is found with no --from.
/usr/bin/cgmeter why check --since 5m | grep 'There is no data from'
[ "$(stat -c %a /var/lib/cgmeter/* | xargs)" = "600 600" ]

[ "$(grep -c 'warning: no reader gets processes' /run/log.txt)" = 1 ]
[ "$(grep -c warning /run/log.txt)" = 1 ]
echo "tainted: $(cat /proc/sys/kernel/tainted)"
echo "verdict: passed"
