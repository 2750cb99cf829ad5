//! The limits of a cgroup and of those above it, in version 1 or 2. They are read only for a workload
//! that is held back, and need no `--source`.

use std::path::{Path, PathBuf};

use cgmeter_model::{CgroupPath, Limit, LimitUnit, V1Controllers};

use super::files;
use crate::workload::{Controller, Hierarchy};

/// Version 1 writes "no limit" as the most pages that a signed 64-bit size can hold.
pub const UNLIMITED_BYTES: u64 = 1 << 62;

/// Each kind of limit on a disk: its keys in `io.max` and `io.stat`, and in version 1 the ends of the
/// names of its file and of the file that counts against it, and its key there.
const DISK_LIMITS: [(LimitUnit, [&str; 2], [&str; 3]); 4] = [
    (LimitUnit::ReadsPerSecond, ["riops=", "rios="], ["read_iops", "serviced", "Read "]),
    (LimitUnit::WritesPerSecond, ["wiops=", "wios="], ["write_iops", "serviced", "Write "]),
    (LimitUnit::ReadBytesPerSecond, ["rbps=", "rbytes="], ["read_bps", "service_bytes", "Read "]),
    (
        LimitUnit::WriteBytesPerSecond,
        ["wbps=", "wbytes="],
        ["write_bps", "service_bytes", "Write "],
    ),
];

pub struct Limits {
    cpu: Option<Controller>,
    memory: Option<Controller>,
    io: Option<Controller>,
    sysfs_root: PathBuf,
}

#[derive(Debug, PartialEq)]
pub struct MemoryLimit {
    pub limit: Limit,
    pub used_bytes: u64,
    /// Whether it has ever made the OOM killer act. Version 1 tells only if it has been reached.
    pub has_killed: bool,
}

#[derive(Debug, PartialEq)]
pub struct DiskLimit {
    pub limit: Limit,
    /// `major:minor`.
    pub device: String,
    /// The cgroup's running total of what the limit is on.
    pub total: u64,
}

impl Limits {
    pub fn new(hierarchy: &Hierarchy, sysfs_root: &Path) -> Self {
        let [cpu, memory, io] = ["cpu", "memory", "io"].map(|name| hierarchy.controller(name));
        Self { cpu, memory, io, sysfs_root: sysfs_root.to_owned() }
    }

    pub fn v1_controllers(&self) -> V1Controllers {
        let [cpu, memory, io] =
            [&self.cpu, &self.memory, &self.io].map(|it| it.as_ref().is_some_and(|it| it.is_v1));
        V1Controllers { cpu, memory, io }
    }

    /// The CPU quotas that have ever run out, from the innermost, each with how often.
    pub fn cpu(&self, path: &CgroupPath) -> Vec<(Limit, u64)> {
        each_ancestor(&self.cpu, path, |cgroup, dir, is_v1| {
            let (file, quota_us, period_us) = if is_v1 {
                let [quota, period] = ["cpu.cfs_quota_us", "cpu.cfs_period_us"];
                (quota, files::number(dir.join(quota))?, files::number(dir.join(period))?)
            } else {
                let text = files::read(dir.join("cpu.max")).ok()?;
                let (quota, period) = text.trim().split_once(' ')?;
                ("cpu.max", quota.parse().ok()?, period.parse().ok()?)
            };
            let cpus = quota_us as f64 / period_us as f64;
            let periods = keyed(&dir.join("cpu.stat"), "nr_throttled ")?;
            (periods != 0).then(|| (limit(cgroup, file, cpus, LimitUnit::Cpus), periods))
        })
    }

    /// Of each cgroup that has any, the lower of its limits on memory, or only the one that can kill.
    pub fn memory(&self, path: &CgroupPath, only_hard: bool) -> Vec<MemoryLimit> {
        each_ancestor(&self.memory, path, |cgroup, dir, is_v1| {
            let names =
                [hard_limit_file(is_v1)].into_iter().chain((!only_hard).then_some("memory.high"));
            let set = names.filter_map(|file| Some((files::number(dir.join(file))?, file)));
            let (bytes, file) = set.min().filter(|(bytes, _)| *bytes < UNLIMITED_BYTES)?;
            let kills = match is_v1 {
                true => files::number(dir.join("memory.failcnt")),
                false => keyed(&dir.join("memory.events.local"), "oom "),
            };
            Some(MemoryLimit {
                used_bytes: self.memory_bytes(cgroup)?,
                limit: limit(cgroup, file, bytes as f64, LimitUnit::Bytes),
                has_killed: kills.is_some_and(|kills| kills != 0),
            })
        })
    }

    /// From what the kernel knew at an OOM kill, if the cgroup's own limit had been reached.
    pub fn memory_at_kill(
        &self,
        path: &CgroupPath,
        [limit_pages, peak_pages]: [u64; 2],
    ) -> Option<Limit> {
        let (file, page_bytes) =
            (hard_limit_file(self.memory.as_ref()?.is_v1), rustix::param::page_size() as f64);
        (limit_pages != 0 && peak_pages >= limit_pages / 10 * 9)
            .then(|| limit(path, file, limit_pages as f64 * page_bytes, LimitUnit::Bytes))
    }

    /// With its page cache and its descendants.
    pub fn memory_bytes(&self, path: &CgroupPath) -> Option<u64> {
        let controller = self.memory.as_ref()?;
        let file = if controller.is_v1 { "memory.usage_in_bytes" } else { "memory.current" };
        files::number(controller.dir(path).join(file))
    }

    /// How much that had been evicted it has ever read back. Without a memory controller of its own,
    /// it is that of the nearest cgroup above.
    pub fn refaulted_bytes(&self, path: &CgroupPath) -> Option<u64> {
        let controller = self.memory.as_ref()?;
        let read =
            |cgroup: CgroupPath| files::read(controller.dir(&cgroup).join("memory.stat")).ok();
        let (stat, prefix) =
            (path.ancestors().find_map(read)?, if controller.is_v1 { "total_" } else { "" });
        let pages = |kind| value(&stat, &format!("{prefix}workingset_refault_{kind} "));
        Some((pages("file")? + pages("anon")?) * rustix::param::page_size() as u64)
    }

    pub fn disk(&self, path: &CgroupPath) -> Vec<DiskLimit> {
        let of_cgroup = |cgroup: &CgroupPath, dir: &Path, is_v1| {
            let read = |file: &str| files::read(dir.join(file)).unwrap_or_default();
            let mut found = Vec::new();
            for (unit, [max_key, stat_key], [v1_limit, v1_stat, v1_key]) in DISK_LIMITS {
                let v1_files = [
                    format!("blkio.throttle.{v1_limit}_device"),
                    format!("blkio.throttle.io_{v1_stat}_recursive"),
                ];
                let (file, stat) =
                    if is_v1 { (&*v1_files[0], &*v1_files[1]) } else { ("io.max", "io.stat") };
                let (max_key, stat_key) = if is_v1 { ("", v1_key) } else { (max_key, stat_key) };
                for (device, rest) in read(file).lines().filter_map(|line| line.split_once(' ')) {
                    let Some(amount) = after(rest, max_key) else { continue };
                    let of_device =
                        |line: &str| after(line.strip_prefix(device)?.strip_prefix(' ')?, stat_key);
                    let total = read(stat).lines().find_map(of_device).unwrap_or(0);
                    let limit = limit(cgroup, file, amount as f64, unit);
                    found.push(DiskLimit { limit, device: device.to_owned(), total });
                }
            }
            Some(found)
        };
        each_ancestor(&self.io, path, of_cgroup).into_iter().flatten().collect()
    }

    /// `device` is a `dev_t` as the kernel keeps it.
    pub fn disk_name(&self, device: u32) -> String {
        let number = format!("{}:{}", device >> 20, device & 0xf_ffff);
        let link = self.sysfs_root.join("dev/block").join(&number).read_link().ok();
        link.and_then(|link| Some(link.file_name()?.display().to_string())).unwrap_or(number)
    }
}

/// All of it, and what is free.
pub fn host_memory_bytes() -> (u64, u64) {
    let info = rustix::system::sysinfo();
    (info.totalram * u64::from(info.mem_unit), info.freeram * u64::from(info.mem_unit))
}

fn hard_limit_file(is_v1: bool) -> &'static str {
    if is_v1 { "memory.limit_in_bytes" } else { "memory.max" }
}

fn each_ancestor<T>(
    controller: &Option<Controller>,
    path: &CgroupPath,
    read: impl Fn(&CgroupPath, &Path, bool) -> Option<T>,
) -> Vec<T> {
    let Some(controller) = controller else { return Vec::new() };
    path.ancestors().filter_map(|it| read(&it, &controller.dir(&it), controller.is_v1)).collect()
}

fn limit(cgroup: &CgroupPath, file: &str, amount: f64, unit: LimitUnit) -> Limit {
    Limit { cgroup: cgroup.clone(), file: file.to_owned(), amount, unit }
}

/// The number on the line of a file that starts with `key`.
fn keyed(file: &Path, key: &str) -> Option<u64> {
    value(&files::read(file).ok()?, key)
}

fn value(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}

/// The number that follows `key` within a line.
fn after(line: &str, key: &str) -> Option<u64> {
    line.split_once(key)?.1.split(' ').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Expects the same of either version's files, for `/pod/app`.
    fn check(is_v1: bool, contents: &[(&str, &str)], names: [&str; 3]) {
        let root = tempfile::tempdir().unwrap();
        files::write(root.path(), contents);
        let controller = Some(Controller { mount: root.path().to_owned(), is_v1 });
        let (cpu, memory, sysfs_root) = (controller.clone(), controller.clone(), PathBuf::new());
        let (limits, app) = (Limits { cpu, memory, io: controller, sysfs_root }, "/pod/app".into());

        assert_eq!(limits.cpu(&app), [(limit(&"/pod".into(), names[0], 0.5, LimitUnit::Cpus), 3)]);
        let memory = limit(&app, names[1], 4096.0, LimitUnit::Bytes);
        assert_eq!(
            limits.memory(&app, false),
            [MemoryLimit { limit: memory, used_bytes: 4000, has_killed: true }]
        );
        assert_eq!(limits.refaulted_bytes(&app), Some(7 * rustix::param::page_size() as u64));
        let disk = limit(&app, names[2], 20.0, LimitUnit::ReadsPerSecond);
        assert_eq!(limits.disk(&app), [DiskLimit { limit: disk, device: "8:1".into(), total: 33 }]);
    }

    #[test]
    fn version_2_is_read() {
        let contents = [
            ("pod/cpu.max", "50000 100000\n"),
            ("pod/cpu.stat", "nr_periods 9\nnr_throttled 3\n"),
            ("pod/memory.max", "max\n"),
            ("pod/memory.stat", "workingset_refault_anon 2\nworkingset_refault_file 5\n"),
            ("pod/app/cpu.max", "400000 100000\n"),
            ("pod/app/cpu.stat", "nr_periods 9\nnr_throttled 0\n"),
            ("pod/app/memory.max", "8192\n"),
            ("pod/app/memory.high", "4096\n"),
            ("pod/app/memory.current", "4000\n"),
            ("pod/app/memory.events.local", "max 4\noom 1\noom_kill 0\n"),
            ("pod/app/io.max", "8:1 rbps=max wbps=max riops=20 wiops=max\n"),
            ("pod/app/io.stat", "8:16 rbytes=1 rios=2\n8:1 rbytes=4096 wbytes=0 rios=33 wios=0\n"),
        ];
        check(false, &contents, ["cpu.max", "memory.high", "io.max"]);
    }

    #[test]
    fn version_1_is_read() {
        let contents = [
            ("pod/cpu.cfs_quota_us", "50000\n"),
            ("pod/cpu.cfs_period_us", "100000\n"),
            ("pod/cpu.stat", "nr_periods 9\nnr_throttled 3\n"),
            ("pod/memory.limit_in_bytes", "9223372036854771712\n"),
            ("pod/app/cpu.cfs_quota_us", "-1\n"),
            ("pod/app/memory.limit_in_bytes", "4096\n"),
            ("pod/app/memory.usage_in_bytes", "4000\n"),
            ("pod/app/memory.failcnt", "12\n"),
            (
                "pod/app/memory.stat",
                "total_workingset_refault_anon 2\ntotal_workingset_refault_file 5\n",
            ),
            ("pod/app/blkio.throttle.read_iops_device", "8:1 20\n"),
            (
                "pod/app/blkio.throttle.io_serviced_recursive",
                "8:1 Write 2\n8:1 Read 33\nTotal 35\n",
            ),
        ];
        check(
            true,
            &contents,
            ["cpu.cfs_quota_us", "memory.limit_in_bytes", "blkio.throttle.read_iops_device"],
        );
    }
}
