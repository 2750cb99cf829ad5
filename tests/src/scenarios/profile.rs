//! The VM profile against known amounts of work, in a guest with a slow disk and swap.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::UdpSocket;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use super::hosts::shell;
use crate::agent::{cgmeter, output};
use crate::cgroup::Cgroup;
use crate::host;
use crate::load::Process;
use crate::profile::{self, BLOCK_BYTES, DATAGRAM_BYTES, LATENCY_MS, Profile};
use crate::taskstats::Taskstats;
use crate::{binary, close, wait_until};

const DELAYACCT: &str = "/proc/sys/kernel/task_delayacct";

/// Ethernet, IP and UDP.
const HEADER_BYTES: f64 = 42.0;

/// The unit of `/sys/block/NAME/stat`.
const SECTOR_BYTES: f64 = 512.0;

/// Judges the finished profile.
type Check = Box<dyn FnOnce(&Profile) -> Result<()>>;

/// Makes workloads, and keeps them until the agent has stopped.
struct Workloads {
    processes: Vec<Process>,
    cgroups: Vec<Cgroup>,
    top: Cgroup,
    /// The version 1 hierarchies, in which each cgroup has a twin.
    twins: Vec<PathBuf>,
}

pub fn known_usage() -> Result<()> {
    host::reconfigure("/sys/fs/cgroup/cgroup.subtree_control", "+memory +io")?;
    let top = Cgroup::fresh()?;
    top.write("cgroup.subtree_control", "+memory +io")?;
    let work = [reads, writes, flushes, writeback, faults, swap, brief_threads, pod, resident];
    Workloads { processes: vec![], cgroups: vec![], top, twins: vec![] }.run(&work)
}

/// A hybrid host. Version 1 has no owner for writeback.
pub fn known_usage_on_v1() -> Result<()> {
    shell("for c in memory blkio; do mkdir /tmp/$c && mount -t cgroup -o $c none /tmp/$c; done")?;
    let twins = vec!["/tmp/memory".into(), "/tmp/blkio".into()];
    let workloads = Workloads { processes: vec![], cgroups: vec![], top: Cgroup::fresh()?, twins };
    workloads.run(&[reads, flushes, faults, resident])
}

/// Each of these workloads' requests passes through two devices.
pub fn stacked_disks() -> Result<()> {
    let top = Cgroup::controlled("io")?;
    host::reconfigure("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    top.write("cgroup.subtree_control", "+memory +io")?;
    let work = [loop_device, multipath];
    Workloads { processes: vec![], cgroups: vec![], top, twins: vec![] }.run(&work)
}

pub fn delays_are_off() -> Result<()> {
    let report = output(&mut cgmeter("doctor --preset vm-profile"))?.succeeded()?.stdout;
    let says =
        |words: [&str; 3]| report.lines().any(|line| words.iter().all(|word| line.contains(word)));
    ensure!(says(["WARN", "DeltaIoCount", "kernel.task_delayacct is off"]), "{report}");
    ensure!(says(["ok", "DeltaCpuCount", "tasks"]), "{report}");
    ensure!(fs::read(DELAYACCT)? == b"0\n", "the setting was changed");
    Ok(())
}

/// The job of the VM that the libvirt test measures. It ends by printing its own totals.
pub fn vm_at_work() -> Result<()> {
    host::reconfigure("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1")?;
    shell("ip addr add 10.0.0.2/24 dev eth0 && ip link set eth0 up")?;
    shell("load read-disk /dev/vda 1000 && load write-disk --flush /dev/vda 100")?;
    // The host's ARP probe may come after the totals are printed. These pings make it negligible.
    shell("for n in 1 2 3 4 5; do ping -q -c 1 -s 1400 -W 60 10.0.0.1 >/dev/null; done")?;
    let socket = UdpSocket::bind("10.0.0.2:0")?;
    socket.set_broadcast(true)?;
    for _ in 0..200 {
        socket.send_to(&[0; DATAGRAM_BYTES], "10.0.0.255:9")?;
    }
    let disk = Disk::now("vda")?;
    let net = |name| {
        let count = fs::read_to_string(format!("/sys/class/net/eth0/statistics/{name}"))?;
        anyhow::Ok(count.trim().parse::<f64>()?)
    };
    wait_until("the datagrams to leave", || Ok(net("tx_packets")? >= 205.0))?;
    let sums = [
        ("BlkR(bytes)", disk.0[Disk::READ_SECTORS] * SECTOR_BYTES),
        ("BlkW(bytes)", disk.0[Disk::WRITTEN_SECTORS] * SECTOR_BYTES),
        ("BlkFlush(reqs)", disk.0[Disk::FLUSHES]),
        ("R(bytes)", net("rx_bytes")?),
        ("T(bytes)", net("tx_bytes")?),
        ("T(packets)", net("tx_packets")?),
    ];
    for (column, sum) in sums {
        println!("own {column} {sum}");
    }
    println!("MemTotal {}\nat rest", host::field("/proc/meminfo", "MemTotal:")?);
    loop {
        std::thread::park();
    }
}

impl Workloads {
    fn run(mut self, work: &[fn(&mut Self) -> Result<Check>]) -> Result<()> {
        host::reconfigure(DELAYACCT, "1")?;
        let quiet = self.cgroup("quiet")?;
        self.start(&quiet, "hoard 1")?;
        let agent = profile::start("--interval 1s --with-pressure")?;
        let checks = work.iter().map(|work| work(&mut self)).collect::<Result<Vec<_>>>()?;
        // The kernel may sit on a cgroup's latest memory figures for two seconds.
        for _ in 0..2 {
            profile::wait_for_interval(&agent)?;
        }
        let profile = Profile::parse(&agent.stop()?.stdout)?;

        // Every check runs, so that one run shows all that is wrong.
        let failures = checks.into_iter().filter_map(|check| check(&profile).err());
        let failures: Vec<_> = failures.collect();
        ensure!(failures.is_empty(), "{failures:?}");

        let quiet = profile.of(&quiet)?;
        let zeros = "CPUTime DeltaCpuCount DeltaIoCount DeltaSwapCount DeltaReclaimCount \
            MemMajorFault(KB) BlkR(reqs) BlkR(ns) BlkW(bytes) BlkW(ns) BlkFlush(reqs) PsiIoSome(ns)";
        for column in zeros.split(' ') {
            ensure!(quiet.sum(column) == Some(0.0), "quiet has {column} {:?}", quiet.sum(column));
        }
        ensure!(quiet.sum("R(bytes)").is_none(), "the host's network counted for a workload");
        // The parent has no tasks, and must not be told of its children's work.
        if let Ok(top) = profile.of(&self.top.path) {
            let [io, faults] =
                ["BlkR(bytes)", "MemMinorFault(KB)"].map(|column| top.sum(column).unwrap_or(0.0));
            ensure!(io == 0.0 && faults < 100.0, "the parent has {io} bytes, {faults} faults");
        }
        Ok(())
    }

    /// Makes a cgroup, and returns its path.
    fn cgroup(&mut self, name: &str) -> Result<String> {
        let cgroup = self.top.child(name)?;
        for twin in &self.twins {
            fs::create_dir_all(twin.join(&cgroup.path[1..]))?;
        }
        self.cgroups.insert(0, cgroup);
        Ok(self.cgroups[0].path.clone())
    }

    /// Sets the memory limit of the latest cgroup.
    fn limit(&self, mib: u32) -> Result<()> {
        let cgroup = &self.cgroups[0];
        let limit = format!("{mib}M");
        match self.twins.first() {
            Some(v1) => {
                Ok(fs::write(v1.join(&cgroup.path[1..]).join("memory.limit_in_bytes"), limit)?)
            }
            None => cgroup.write("memory.max", limit),
        }
    }

    fn spawn(&self, path: &str, args: &str) -> Result<Process> {
        let mounts = self.twins.iter().cloned().chain([host::cgroup2_mount()?]);
        let procs = mounts.map(|mount| File::create(mount.join(&path[1..]).join("cgroup.procs")));
        let procs = procs.collect::<Result<Vec<_>, _>>()?;
        let mut command = Command::new(binary("load"));
        command.args(args.split(' ')).stdout(Stdio::piped());
        // SAFETY: the closure makes only system calls and does not allocate.
        unsafe {
            command.pre_exec(move || procs.iter().try_for_each(|mut file| file.write_all(b"0")))
        };
        Process::spawn(&mut command)
    }

    /// Starts a workload that stays. Returns its id once it has printed a line.
    fn start(&mut self, path: &str, args: &str) -> Result<u32> {
        self.processes.push(self.spawn(path, args)?);
        self.next_line()
    }

    fn next_line(&mut self) -> Result<u32> {
        let process = self.processes.last_mut().context("nothing is running")?;
        let output = process.0.stdout.as_mut().context("no output")?;
        ensure!(
            BufReader::with_capacity(1, output).read_line(&mut String::new())? > 0,
            "it failed"
        );
        Ok(process.pid())
    }

    /// Runs a workload to its end, and returns the kernel's account of it.
    fn finish(&self, path: &str, args: &str) -> Result<Taskstats> {
        let process = self.spawn(path, args)?;
        let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&process.0)), exited)?;
        let stats = Taskstats::of(process.pid())?;
        process.finish()?;
        Ok(stats)
    }
}

/// The fields of `/sys/block/NAME/stat`.
struct Disk(Vec<f64>);

impl Disk {
    const READ_SECTORS: usize = 2;
    const READ_MS: usize = 3;
    const WRITES: usize = 4;
    const WRITTEN_SECTORS: usize = 6;
    const WRITE_MS: usize = 7;
    const FLUSHES: usize = 15;
    const FLUSH_MS: usize = 16;

    fn now(name: &str) -> Result<Self> {
        let stat = fs::read_to_string(format!("/sys/block/{name}/stat"))?;
        Ok(Self(stat.split_whitespace().map(str::parse).collect::<Result<_, _>>()?))
    }

    /// How much each field has grown since this reading.
    fn gains(&self, name: &str) -> Result<Vec<f64>> {
        Ok(Self::now(name)?.0.iter().zip(&self.0).map(|(now, before)| now - before).collect())
    }
}

fn bytes(blocks: u32) -> f64 {
    f64::from(blocks) * BLOCK_BYTES as f64
}

/// Compares a count and a mean delay with the task's own. In taskstats the count is at `offset`, and the
/// total delay follows it.
fn delays(rows: &Profile, name: &str, stats: &Taskstats, offset: usize) -> Result<()> {
    let count = format!("Delta{name}Count");
    let mean = format!("Avg{name}Delay(ns)");
    rows.agrees(&count, stats.get(offset))?;
    close(&mean, rows.total(&mean, &count), stats.get(offset + 8), 3.0)
}

fn reads(workloads: &mut Workloads) -> Result<Check> {
    let path = workloads.cgroup("reads")?;
    let before = Disk::now("vda")?;
    let stats = workloads.finish(&path, "read-disk /dev/vda 40")?;
    let disk = before.gains("vda")?;
    Ok(Box::new(move |profile| {
        let rows = profile.of(&path)?;
        rows.agrees("BlkR(reqs)", 40.0)?;
        rows.agrees("BlkR(bytes)", bytes(40))?;
        rows.agrees("BlkR(ns)", disk[Disk::READ_MS] * 1e6)?;
        ensure!(rows.sum("BlkW(reqs)") == Some(0.0), "a reader wrote");
        delays(&rows, "Io", &stats, Taskstats::BLKIO_COUNT)
    }))
}

fn writes(workloads: &mut Workloads) -> Result<Check> {
    // The I/O controller stops one level above it, so the requests are BPF's count.
    let parent = workloads.cgroup("no-io-below")?;
    let before = Disk::now("vda")?;
    let path = workloads.cgroup("no-io-below/writes")?;
    workloads.finish(&path, "write-disk /dev/vda 30")?;
    let disk = before.gains("vda")?;
    Ok(Box::new(move |profile| {
        let rows = profile.of(&path)?;
        rows.agrees("BlkW(reqs)", 30.0)?;
        rows.agrees("BlkW(bytes)", bytes(30))?;
        let twice = profile.of(&parent).ok().and_then(|rows| rows.sum("BlkW(bytes)"));
        ensure!(twice.unwrap_or(0.0) == 0.0, "its parent wrote {twice:?} too");
        rows.agrees("BlkW(ns)", disk[Disk::WRITE_MS] * 1e6)
    }))
}

fn flushes(workloads: &mut Workloads) -> Result<Check> {
    let path = workloads.cgroup("flushes")?;
    let before = Disk::now("vda")?;
    if let [_, blkio] = &workloads.twins[..] {
        // Without a rule this kernel counts nothing, and BPF stands in, as it does for `reads`.
        let rule = format!("{} 1000000", fs::read_to_string("/sys/block/vda/dev")?.trim());
        fs::write(blkio.join(&path[1..]).join("blkio.throttle.write_iops_device"), rule)?;
    }
    workloads.finish(&path, "write-disk --flush /dev/vda 20")?;
    let disk = before.gains("vda")?;
    Ok(Box::new(move |profile| {
        let rows = profile.of(&path)?;
        rows.agrees("BlkW(bytes)", bytes(20))?;
        rows.agrees("BlkFlush(reqs)", 20.0)?;
        // A cgroup's files take a flush for a write.
        rows.agrees("BlkW(reqs)", 40.0)?;
        // The disk's write time has each flush in it too, from the same start as ours.
        let ns = ["BlkW(ns)", "BlkFlush(ns)"].map(|column| rows.sum(column).unwrap_or(0.0));
        close("flushes and their writes", ns[0] + ns[1], disk[Disk::WRITE_MS] * 1e6, 3.0)?;
        rows.agrees("BlkFlush(ns)", disk[Disk::FLUSH_MS] * 1e6)
    }))
}

/// The kernel's flusher does the writing, after the workload has gone.
fn writeback(workloads: &mut Workloads) -> Result<Check> {
    let path = workloads.cgroup("writeback")?;
    let before = Disk::now("vda")?;
    // The last to close a disk would write it out.
    let _held = File::open("/dev/vda")?;
    workloads.finish(&path, "dirty-disk /dev/vda 1024")?;
    ensure!(before.gains("vda")?[Disk::WRITTEN_SECTORS] == 0.0, "it wrote for itself");
    host::reconfigure("/proc/sys/vm/dirty_expire_centisecs", "1")?;
    host::reconfigure("/proc/sys/vm/dirty_writeback_centisecs", "10")?;
    let written = || anyhow::Ok(before.gains("vda")?[Disk::WRITTEN_SECTORS] * SECTOR_BYTES);
    wait_until("writeback", || Ok(written()? >= bytes(1024)))?;
    let disk = before.gains("vda")?;
    Ok(Box::new(move |profile| {
        let rows = profile.of(&path)?;
        rows.agrees("BlkW(bytes)", bytes(1024))?;
        // These requests are so few and large that the two clocks' different starts and ends show.
        let ms = rows.sum("BlkW(ns)").unwrap_or(0.0) / 1e6;
        let bounds = disk[Disk::WRITES] * LATENCY_MS..=1.5 * disk[Disk::WRITE_MS];
        println!("writeback BlkW(ns): {ms:.1} ms, within {bounds:?}");
        ensure!(bounds.contains(&ms), "writeback took {ms} ms");
        Ok(())
    }))
}

/// It reads, since the loop device would leave writes in its backing file's page cache.
fn loop_device(workloads: &mut Workloads) -> Result<Check> {
    // A read ahead can complete while the hook handles the loop device's request. The kernel then skips
    // the hook, which is rare unless the CPU is emulated.
    shell("blockdev --setra 0 /dev/vdb && losetup /dev/loop0 /dev/vdb")?;
    let by_files = workloads.cgroup("loop")?;
    // With a workload inside it, its requests are BPF's count.
    let by_programs = workloads.cgroup("loop-parent")?;
    workloads.cgroup("loop-parent/child")?;
    let mut read_bytes = Vec::new();
    for path in [by_files, by_programs] {
        host::reconfigure("/proc/sys/vm/drop_caches", "1")?;
        let before = Disk::now("vdb")?;
        workloads.finish(&path, "read-disk /dev/loop0 256")?;
        read_bytes.push((path, before.gains("vdb")?[Disk::READ_SECTORS] * SECTOR_BYTES));
    }
    shell("losetup -d /dev/loop0")?;
    Ok(Box::new(move |profile| {
        for (path, read_bytes) in read_bytes {
            ensure!(read_bytes >= bytes(256), "the disk read only {read_bytes} bytes");
            profile.of(&path)?.agrees("BlkR(bytes)", read_bytes)?;
        }
        Ok(())
    }))
}

fn multipath(workloads: &mut Workloads) -> Result<Check> {
    let path = workloads.cgroup("multipath")?;
    workloads.finish(&path, &format!("read-disk /dev/{} 40", host::multipath_disk()?))?;
    Ok(Box::new(move |profile| {
        let rows = profile.of(&path)?;
        rows.agrees("BlkR(reqs)", 40.0)?;
        rows.agrees("BlkR(bytes)", bytes(40))
    }))
}

fn faults(workloads: &mut Workloads) -> Result<Check> {
    let path = workloads.cgroup("faults")?;
    let stats = workloads.finish(&path, "touch 64 1")?;
    Ok(Box::new(move |profile| {
        let rows = profile.of(&path)?;
        rows.agrees("MemMinorFault(KB)", 64.0 * 256.0)?;
        rows.agrees("MemMinorFault(KB)", stats.get(Taskstats::MINFLT))
    }))
}

fn swap(workloads: &mut Workloads) -> Result<Check> {
    shell("mkswap /dev/vdb >/dev/null && swapon /dev/vdb")?;
    let path = workloads.cgroup("swap")?;
    // At `memory.max` the kernel kills the workload if all of its pages are still being written to
    // swap, which depends on how fast the emulator's disk is. At `memory.high` it makes it wait.
    workloads.cgroups[0].write("memory.high", "12M")?;
    let swapped_kib = || {
        let pages = |key| host::field("/proc/vmstat", key);
        anyhow::Ok([4.0 * pages("pswpin")?, 4.0 * pages("pswpout")?])
    };
    let kib_before = swapped_kib()?;
    let before = Disk::now("vdb")?;
    let stats = workloads.finish(&path, "touch 20 2")?;
    let kib = swapped_kib()?;
    let in_kib = kib[0] - kib_before[0];
    let out_kib = kib[1] - kib_before[1];
    // The workload exits without waiting for its last writes, and the disk counts each when it ends.
    wait_until("the writes to swap to end", || {
        Ok(before.gains("vdb")?[Disk::WRITTEN_SECTORS] * SECTOR_BYTES >= out_kib * 1024.0)
    })?;
    let disk = before.gains("vdb")?;
    let dir = &workloads.cgroups[0].dir;
    let counts_swap = host::field(dir.join("memory.stat"), "pswpin").is_ok();
    let pressure = fs::read_to_string(dir.join("memory.pressure"))?;
    let stalled_us: f64 = pressure.trim().rsplit('=').next().unwrap_or_default().parse()?;
    Ok(Box::new(move |profile| {
        let rows = profile.of(&path)?;
        if counts_swap {
            rows.agrees("MemSwapIn(KB)", in_kib)?;
            rows.agrees("MemSwapOut(KB)", out_kib)?;
        } else {
            ensure!(rows.sum("MemSwapIn(KB)").is_none(), "this kernel cannot tell");
        }
        rows.agrees("BlkR(bytes)", disk[Disk::READ_SECTORS] * SECTOR_BYTES)?;
        rows.agrees("BlkW(bytes)", disk[Disk::WRITTEN_SECTORS] * SECTOR_BYTES)?;
        rows.agrees("MemMajorFault(KB)", stats.get(Taskstats::MAJFLT))?;
        rows.agrees("PsiMemoryFull(ns)", stalled_us * 1e3)?;
        rows.agrees("DeltaCpuCount", stats.get(Taskstats::CPU_COUNT))?;
        delays(&rows, "Swap", &stats, Taskstats::SWAPIN_COUNT)?;
        delays(&rows, "Reclaim", &stats, Taskstats::FREEPAGES_COUNT)
    }))
}

/// The brief threads live and die between readings, or span just one. Then one long task is checked by
/// both of the clocks that taskstats has.
fn brief_threads(workloads: &mut Workloads) -> Result<Check> {
    let brief = workloads.cgroup("brief")?;
    workloads.finish(&brief, "waves 5 1 400000")?;
    let cpu_ns = workloads.cgroups[0].cpu_s()? * 1e9;
    let long = workloads.cgroup("long")?;
    let stats = workloads.finish(&long, "burn 1500000")?;
    Ok(Box::new(move |profile| {
        let check = |path, mean, expected| {
            close(mean, profile.of(path)?.total(mean, "DeltaCpuCount"), expected, 3.0)
        };
        check(&brief, "AvgCpuVirtual(ns)", cpu_ns)?;
        check(&long, "AvgCpuVirtual(ns)", stats.get(Taskstats::CPU_RUN_VIRTUAL))?;
        check(&long, "AvgCpuReal(ns)", stats.get(Taskstats::CPU_RUN_REAL))
    }))
}

/// Two containers share a namespace, whose veth leads to an echo that answers briefly.
fn pod(workloads: &mut Workloads) -> Result<Check> {
    const DATAGRAMS: u32 = 500;
    const REPLY_BYTES: usize = 100;
    let sandbox = workloads.cgroup("sandbox")?;
    let app = workloads.cgroup("app")?;
    host::reconfigure("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")?;
    shell("ip link add outside type veth && ip addr add 10.0.0.1/24 dev outside")?;
    shell("ip link set outside up")?;
    let echo = UdpSocket::bind("10.0.0.1:7")?;
    echo.set_read_timeout(Some(crate::PATIENCE))?;
    let pid = workloads.start(&sandbox, &format!("exchange {DATAGRAMS}"))?;
    workloads.start(&app, &format!("join {pid}"))?;
    shell(&format!("ip link set veth0 netns {pid}"))?;
    for _ in 0..DATAGRAMS {
        echo.send_to(&[0; REPLY_BYTES], echo.recv_from(&mut [0])?.1)?;
    }
    Ok(Box::new(move |profile| {
        let rows = profile.of(&sandbox)?;
        let count = f64::from(DATAGRAMS);
        rows.agrees("T(packets)", count)?;
        rows.agrees("T(bytes)", count * (DATAGRAM_BYTES as f64 + HEADER_BYTES))?;
        rows.agrees("R(packets)", count)?;
        rows.agrees("R(bytes)", count * (REPLY_BYTES as f64 + HEADER_BYTES))?;
        let columns = rows
            .header
            .iter()
            .filter(|name| ["R(", "T("].iter().any(|direction| name.starts_with(direction)));
        ensure!(columns.filter_map(|name| rows.last(name)).count() == 16, "a column is empty");
        ensure!(profile.of(&app)?.sum("T(bytes)").is_none(), "the namespace counted twice");
        Ok(())
    }))
}

fn resident(workloads: &mut Workloads) -> Result<Check> {
    let path = workloads.cgroup("resident")?;
    workloads.limit(100)?;
    let pid = workloads.start(&path, "hoard 40")?;
    let kib = host::field(format!("/proc/{pid}/status"), "RssAnon:")?;
    Ok(Box::new(move |profile| {
        let rows = profile.of(&path)?;
        let limit_kib = 102_400.0;
        let check = |name, expected| close(name, rows.last(name).unwrap_or(0.0), expected, 3.0);
        check("MemRSS(KB)", kib)?;
        check("MemActual(KB)", limit_kib)?;
        check("MemAvailable(KB)", limit_kib)?;
        check("MemUnused(KB)", limit_kib - kib)
    }))
}
