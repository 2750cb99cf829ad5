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

# The agent must count this very service, with just these capabilities, and stop cleanly.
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
    systemctl stop cgmeter
    if systemctl is-failed --quiet cgmeter; then exit 1; fi
}

echo 2 >/proc/sys/kernel/perf_event_paranoid
check 000000c000000000

# The drop-in that docs/deploy.md gives for Debian's default.
echo 3 >/proc/sys/kernel/perf_event_paranoid
printf '[Service]\nAmbientCapabilities=%s\nCapabilityBoundingSet=%s\n' \
    CAP_SYS_ADMIN CAP_SYS_ADMIN >$dropins/admin.conf
check 000000c000200000

# Both runs are in the recording, which is found with no --from.
/usr/bin/cgmeter why check --since 5m | grep 'There is no data from'
[ "$(stat -c %a /var/lib/cgmeter/* | xargs)" = "600 600" ]

if grep -q warning /run/log.txt; then exit 1; fi
echo "tainted: $(cat /proc/sys/kernel/tainted)"
echo "verdict: passed"
