//! Kernels that are older, preemptible, locked down or scheduled by BPF.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use super::hosts::{refuses, shell};
use crate::agent::{Agent, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::host;
use crate::load::{Process, enter};

pub(super) const BPF_PROG_GET_FD_BY_ID: libc::c_int = 13;

/// Makes the guest's BTF look like that of a kernel before 6.1, for the scenarios after it too.
/// There a raw tracepoint program with a hash map that is not preallocated fires a warning.
pub fn without_bpf_mem_alloc() -> Result<()> {
    const BTF: &str = "/sys/kernel/btf/vmlinux";
    ensure!(growing_maps()?.0 == 1, "the usual path has changed, or this check sees nothing");
    let mut btf = fs::read(BTF)?;
    let name = b"\0bpf_mem_alloc\0";
    let at = btf
        .windows(name.len())
        .position(|bytes| bytes == name)
        .context("it is that old already")?;
    btf[at + 1] = b'x';
    fs::write("/tmp/btf", btf)?;
    shell(&format!("mount --bind /tmp/btf {BTF}"))?;

    let (growing, kernel_mib) = growing_maps()?;
    println!("the agent takes {kernel_mib:.1} MiB of the kernel's memory");
    ensure!(growing == 0, "a raw tracepoint program uses a hash map that is not preallocated");
    ensure!((8.0..=32.0).contains(&kernel_mib), "that is not between 8 and 32 MiB");
    Ok(())
}

/// How many hash maps without preallocation the agent's raw tracepoint programs use, and all the
/// kernel memory that it is charged for.
fn growing_maps() -> Result<(usize, f64)> {
    const BPF_MAP_GET_FD_BY_ID: libc::c_int = 14;
    const RAW_TRACEPOINT: u32 = 17;
    // The map types `HASH`, `PERCPU_HASH` and `HASH_OF_MAPS`.
    const HASHES: [u32; 3] = [1, 5, 13];
    const NO_PREALLOC: u32 = 1;
    // Positions of 32-bit words in `bpf_prog_info` and `bpf_map_info`.
    const TYPE: usize = 0;
    const NR_MAP_IDS: usize = 13;
    const MAP_IDS: usize = 14;
    const MAP_FLAGS: usize = 5;
    let cgroup = Cgroup::metered()?;
    let agent = Agent::start(enter(&cgroup, &mut cgmeter("stat"))?)?;
    let mut programs = 0;
    let mut growing = 0;
    for id in agent.fdinfo("prog_id:")? {
        let mut info = [0_u32; 16];
        let mut maps = [0_u32; 64];
        let address = (maps.as_mut_ptr().expose_provenance() as u64).to_ne_bytes();
        info[NR_MAP_IDS] = maps.len() as u32;
        for (word, bytes) in info[MAP_IDS..].iter_mut().zip(address.as_chunks().0) {
            *word = u32::from_ne_bytes(*bytes);
        }
        describe(BPF_PROG_GET_FD_BY_ID, id as u32, &mut info)?;
        if info[TYPE] == RAW_TRACEPOINT {
            programs += 1;
            for &id in &maps[..info[NR_MAP_IDS] as usize] {
                let mut info = [0_u32; 6];
                describe(BPF_MAP_GET_FD_BY_ID, id, &mut info)?;
                if HASHES.contains(&info[TYPE]) && info[MAP_FLAGS] & NO_PREALLOC != 0 {
                    growing += 1;
                }
            }
        }
    }
    ensure!(programs != 0, "no raw tracepoint program was found");
    let kernel_mib = cgroup.kernel_mib()?;
    agent.stop()?;
    Ok((growing, kernel_mib))
}

/// Fills `info` for the program or map that the command `open` finds by its id, and returns its
/// descriptor.
pub(super) fn describe(open: libc::c_int, id: u32, info: &mut [u32]) -> Result<OwnedFd> {
    const GET_INFO_BY_FD: libc::c_int = 15;
    #[repr(C)]
    struct Request(libc::c_int, u32, *mut u32);
    let by_id = [id, 0, 0];
    // SAFETY: the first call only reads `by_id`, and returns a new descriptor. The second writes no
    // more than `info` holds, and to a buffer that `info` points to, no more than it says.
    unsafe {
        let fd = libc::syscall(libc::SYS_bpf, open, &raw const by_id, size_of_val(&by_id));
        ensure!(fd >= 0, io::Error::last_os_error());
        let fd = OwnedFd::from_raw_fd(fd as libc::c_int);
        let mut request = Request(fd.as_raw_fd(), size_of_val(info) as u32, info.as_mut_ptr());
        let status =
            libc::syscall(libc::SYS_bpf, GET_INFO_BY_FD, &raw mut request, size_of::<Request>());
        ensure!(status == 0, io::Error::last_os_error());
        Ok(fd)
    }
}

/// Tasks come, go and preempt the agent as it visits them, and cgroups come in bursts. Nothing is lost,
/// so the agent must warn of nothing.
pub fn no_false_warnings() -> Result<()> {
    let top = Cgroup::fresh()?;
    let makers = Cgroup::fresh()?;
    let _sleepers = Process::load(&makers, "spin --threads 300 --burn-us 0 --sleep-us 1000000000")?;
    let _preempter =
        Process::load(&makers, "spin --threads 2 --fifo 5 --burn-us 0 --sleep-us 2000")?;
    let agent = Agent::stat("-e cpu-clock --interval 100ms")?;
    Process::load(&makers, &format!("churn {} 100 1000", top.dir.display()))?.finish()?;
    let burst = format!("crowd {} 50 1000", top.dir.display());
    let crowd = Process::load(&makers, &burst)?.ready()?;
    agent.wait_intervals(20)?;
    let stat = agent.stop()?;
    drop(crowd);
    ensure!(!stat.stderr.contains("warning"), "{}", stat.stderr);
    let rows = stat.rows()?;
    ensure!(rows.of_kind("unattributed").cpu_s() == 0.0, "some work is unattributed");
    let brief = |n| rows.of(&format!("{}/brief-{n}", top.path));
    ensure!((0..100).all(|n| brief(n).sum(|row| row.waits) != 0.0), "a task's waits are missing");

    // The opt-in programs allocate too.
    let profile = "stat -e cs --source tasks -- /bin/load waves 10 10 100";
    let printed = output(&mut cgmeter(profile))?.succeeded()?.stderr;
    ensure!(!printed.contains("loading"), "{printed}");
    Ok(())
}

/// Lockdown cannot be undone, so this must be the last scenario of its guest.
pub fn lockdown() -> Result<()> {
    shell("mount -t securityfs none /sys/kernel/security")?;
    host::reconfigure("/sys/kernel/security/lockdown", "confidentiality")?;
    shell("umount /sys/kernel/security")?;
    refuses(&["lockdown forbids", "lockdown=integrity"])
}

/// No scheduler is loaded; sysfs only says so.
pub fn bpf_scheduler() -> Result<()> {
    let sysfs = sysfs_with(&[
        ("kernel/sched_ext/state", "enabled"),
        ("kernel/sched_ext/root/ops", "simple"),
    ])?;
    for command in ["doctor", "why / --duration 200ms --details"] {
        let flags = format!("{command} -e cs --sysfs-root {}", sysfs.path().display());
        let printed = output(&mut cgmeter(&flags))?.succeeded()?.stdout;
        ensure!(printed.contains("`simple` is running under sched_ext"), "{printed}");
    }
    Ok(())
}

/// A sysfs root with these files, and this machine's CPUs and, unless the files say otherwise, PMUs.
pub(super) fn sysfs_with(files: &[(&str, &str)]) -> Result<tempfile::TempDir> {
    let root = tempfile::tempdir()?;
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        fs::write(path, format!("{text}\n"))?;
    }
    for name in ["bus", "devices"].into_iter().filter(|name| !root.path().join(name).exists()) {
        symlink(Path::new("/sys").join(name), root.path().join(name))?;
    }
    Ok(root)
}
