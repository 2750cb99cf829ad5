//! The profile of a real QEMU guest, under a real libvirt daemon.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::Process;
use cgmeter_tests::profile::{self, Profile};
use cgmeter_tests::{close, host, wait_for, wait_until};
use rustix::process::Signal;

use crate::lab;
use crate::lab::guest::{Guest, KERNEL_FLAGS};

const KERNEL: &str = "amd64-6.1-devices";
const BALLOON_KIB: f64 = 393_216.0;

/// The columns for rows 23 to 53 of the profile's list. Three columns come before its row 1.
const VM_COLUMNS: Range<usize> = 25..56;

/// A libvirtd in namespaces of its own.
struct Daemon {
    process: Process,
    cgroup: Cgroup,
    dir: tempfile::TempDir,
}

pub fn a_libvirt_guest_has_its_name_balloon_disk_and_network() -> Result<()> {
    let daemon = Daemon::start()?;
    let dir = daemon.dir.path();
    let top = &daemon.cgroup.path;
    let agent =
        profile::start(&format!("--interval 1s --include {top} --host-root {}", dir.display()))?;
    // The agent counts a guest from zero only if libvirt has answered once before the guest began.
    profile::wait_for_interval(&agent)?;
    daemon.boot()?;
    let console = dir.join("console");
    wait_until("the guest's work", || {
        let text = String::from_utf8_lossy(&fs::read(&console)?).into_owned();
        ensure!(!text.contains("verdict: failed"), "{text}");
        Ok(text.contains("at rest"))
    })?;
    let path = format!("{top}/machine/qemu-1-db-prod.libvirt-qemu");
    let profile_so_far = || Profile::parse(&agent.printed())?.of(&path);
    profile::wait_for_interval(&agent)?;
    let vm = wait_for("a row with all of the list's rows 23 to 53", || {
        let vm = profile_so_far()?;
        let is_complete = vm.header[VM_COLUMNS].iter().all(|name| vm.last(name).is_some());
        Ok(is_complete.then_some(vm))
    })?;
    ensure!(vm.rows.iter().all(|row| row[2] == "db-prod"), "the VM is misnamed");
    // The guest prints its own count for six of the columns.
    let console_text = fs::read_to_string(&console)?;
    let guest_counts: Vec<_> = console_text
        .lines()
        .filter_map(|line| line.strip_prefix("own ")?.split_once(' '))
        .collect();
    ensure!(guest_counts.len() == 6, "{console_text}");
    for (column, sum) in guest_counts {
        vm.agrees(column, sum.trim().parse()?)?;
    }

    let stats = dir.join("domstats");
    fs::write(&stats, daemon.virsh("domstats")?.replace('=', " "))?;
    let domstat = |key| host::field(&stats, key);
    for (column, key) in [
        ("BlkR(reqs)", "block.0.rd.reqs"),
        ("BlkW(reqs)", "block.0.wr.reqs"),
        ("BlkR(ns)", "block.0.rd.times"),
        ("BlkW(ns)", "block.0.wr.times"),
        ("BlkFlush(ns)", "block.0.fl.times"),
    ] {
        vm.agrees(column, domstat(key)?)?;
    }
    let check_last =
        |column, expected| close(column, vm.last(column).unwrap_or(0.0), expected, 3.0);
    check_last("MemActual(KB)", BALLOON_KIB)?;
    check_last("MemAvailable(KB)", host::field(&console, "MemTotal")?)?;
    check_last("MemUnused(KB)", domstat("balloon.unused")?)?;

    // While the daemon hangs, the other sources go on. Afterwards its figures return.
    daemon.process.signal(Signal::STOP)?;
    wait_until("libvirt to be missed", || Ok(profile_so_far()?.last("MemActual(KB)").is_none()))?;
    let vm = profile_so_far()?;
    ensure!(
        vm.last("BlkR(reqs)").is_none() && vm.last("T(bytes)").is_some(),
        "{:?}",
        vm.rows.last()
    );
    daemon.process.signal(Signal::CONT)?;
    wait_until("libvirt to return", || Ok(profile_so_far()?.last("BlkR(reqs)").is_some()))?;
    ensure!(agent.stop()?.stderr.contains("`libvirt`: the daemon is slow to answer"));
    Ok(())
}

impl Daemon {
    fn start() -> Result<Self> {
        let cgroup = Cgroup::fresh()?;
        let dir = tempfile::tempdir()?;
        let guest = Guest::new(KERNEL, 1);
        guest.pack(&["vm_at_work"], None, &dir.path().join("initramfs"))?;
        fs::copy(guest.image()?, dir.path().join("kernel"))?;
        let procs = File::create(cgroup.dir.join("cgroup.procs"))?;
        let mut command = Command::new("unshare");
        command.args(["--mount", "--net", "--cgroup"]);
        command.args(["sh", "-c", include_str!("libvirtd.sh"), "sh"]);
        command.arg(dir.path()).args([lab::part("libvirt")?, lab::part("qemu")?]);
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { command.pre_exec(move || (&procs).write_all(b"0")) };
        let mut daemon = Self { process: Process::spawn(&mut command)?, cgroup, dir };
        wait_until("libvirtd", || {
            let log = fs::read_to_string(daemon.dir.path().join("log")).unwrap_or_default();
            ensure!(daemon.process.0.try_wait()?.is_none(), "libvirtd did not start: {log}");
            Ok(daemon.virsh("list").is_ok())
        })?;
        Ok(daemon)
    }

    fn boot(&self) -> Result<()> {
        let dir = self.dir.path();
        File::create(dir.join("disk"))?.set_len(16 << 20)?;
        fs::write(dir.join("domain.xml"), domain(dir))?;
        self.virsh(&format!("create {}/domain.xml", dir.display()))?;
        Ok(())
    }

    /// Runs `virsh` in the daemon's mount namespace, so that it can reach no other daemon.
    fn virsh(&self, args: &str) -> Result<String> {
        ensure!(self.dir.path().join("run/libvirt/libvirt-sock").exists(), "it is not listening");
        let mut command = Command::new("nsenter");
        command.args(["--mount", "--target", &self.process.pid().to_string()]);
        command.args(["virsh", "--connect", "qemu:///system"]).args(args.split(' '));
        let output = command.output().context("running virsh")?;
        ensure!(
            output.status.success(),
            "virsh {args}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }
}

impl Drop for Daemon {
    /// The guest is not a child of this process, so it is killed through the daemon's cgroup.
    fn drop(&mut self) {
        let _ = self.cgroup.write("cgroup.kill", 1);
    }
}

fn domain(dir: &Path) -> String {
    let dir = dir.display();
    format!(
        "<domain type='qemu'>
          <name>db-prod</name>
          <memory unit='KiB'>{BALLOON_KIB}</memory>
          <os>
            <type arch='x86_64' machine='pc'>hvm</type>
            <kernel>{dir}/kernel</kernel>
            <initrd>{dir}/initramfs</initrd>
            <cmdline>console=ttyS0 {KERNEL_FLAGS}</cmdline>
          </os>
          <features><acpi/></features>
          <devices>
            <disk type='file'><source file='{dir}/disk'/><target dev='vda'/></disk>
            <interface type='ethernet'>
              <model type='virtio'/><driver name='qemu'/><rom enabled='no'/>
              <source><ip address='10.0.0.1' prefix='24'/></source>
            </interface>
            <serial type='file'><source path='{dir}/console'/></serial>
            <memballoon model='virtio'><stats period='1'/></memballoon>
            <controller type='usb' model='none'/>
          </devices>
        </domain>"
    )
}
