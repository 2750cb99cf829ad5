//! The names and formats of the files that a cgroup's controllers keep, in version 1 and 2.
//!
//! Each call reads the files afresh and nothing is remembered, so callers take their own deltas.
//! A cgroup's figures include those of its descendants. A file that is missing or malformed gives
//! `None` or nothing, since a cgroup can be removed at any moment.

mod cpu;
mod io;
mod memory;
mod pressure;

use std::path::PathBuf;

use cgmeter_model::{CgroupPath, Limit, LimitUnit, V1Controllers};

pub use self::cpu::{CpuFiles, Throttling};
pub use self::io::{DiskLimit, IoFiles};
pub use self::memory::{MemoryFiles, MemoryLimit};
pub use self::pressure::PressureFiles;
use crate::workload::{Controller, Hierarchy};

/// The files of each controller. On a hybrid host they can be of different versions.
#[derive(Clone)]
pub struct CgroupFs {
    pub cpu: CpuFiles,
    pub memory: MemoryFiles,
    pub io: IoFiles,
    pub pressure: PressureFiles,
}

impl CgroupFs {
    pub fn new(hierarchy: &Hierarchy) -> Self {
        Self {
            cpu: CpuFiles(hierarchy.controller("cpu")),
            memory: MemoryFiles(hierarchy.controller("memory")),
            io: IoFiles(hierarchy.controller("io")),
            pressure: PressureFiles(hierarchy.unified()),
        }
    }

    /// Every controller's files are below `mount`.
    #[cfg(test)]
    pub fn at(mount: &std::path::Path, is_v1: bool) -> Self {
        let controller = Some(Controller { mount: mount.to_owned(), is_v1 });
        Self {
            cpu: CpuFiles(controller.clone()),
            memory: MemoryFiles(controller.clone()),
            io: IoFiles(controller.clone()),
            pressure: PressureFiles(controller),
        }
    }

    pub fn v1_controllers(&self) -> V1Controllers {
        let is_v1 = |mounted: &Option<Controller>| {
            mounted.as_ref().is_some_and(|controller| controller.is_v1)
        };
        V1Controllers {
            cpu: is_v1(&self.cpu.0),
            memory: is_v1(&self.memory.0),
            io: is_v1(&self.io.0),
        }
    }
}

/// One cgroup's directory under one controller.
struct CgroupDir {
    dir: PathBuf,
    is_v1: bool,
}

impl CgroupDir {
    /// Returns `None` if the controller is not mounted.
    fn of(controller: &Option<Controller>, path: &CgroupPath) -> Option<Self> {
        let controller = controller.as_ref()?;
        Some(Self { dir: controller.dir(path), is_v1: controller.is_v1 })
    }

    fn read(&self, file: &str) -> Option<String> {
        super::files::read(self.dir.join(file)).ok()
    }

    fn number(&self, file: &str) -> Option<u64> {
        super::files::number(self.dir.join(file))
    }
}

fn limit(cgroup: &CgroupPath, file: &str, amount: f64, unit: LimitUnit) -> Limit {
    Limit { cgroup: cgroup.clone(), file: file.to_owned(), amount, unit }
}

/// Finds the value of `key` in what the kernel calls a flat keyed file, whose lines are `KEY VALUE`.
fn flat_keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::files;

    /// Expects the same limits for `/pod/app` from either version's files. Only the names of the
    /// files that hold the CPU, memory and disk limits differ.
    fn check(
        is_v1: bool,
        contents: &[(&str, &str)],
        [cpu_file, memory_file, disk_file]: [&str; 3],
    ) {
        let root = tempfile::tempdir().unwrap();
        files::write(root.path(), contents);
        let cgroupfs = CgroupFs::at(root.path(), is_v1);
        let app = "/pod/app".into();

        let quota = limit(&"/pod".into(), cpu_file, 0.5, LimitUnit::Cpus);
        assert_eq!(cgroupfs.cpu.exhausted_quotas(&app), [(quota, 3)]);
        let memory = limit(&app, memory_file, 4096.0, LimitUnit::Bytes);
        assert_eq!(
            cgroupfs.memory.limits(&app, false),
            [MemoryLimit { limit: memory, used_bytes: 4000, has_killed: true }]
        );
        assert_eq!(
            cgroupfs.memory.refaulted_bytes(&app),
            Some(7 * rustix::param::page_size() as u64)
        );
        let disk = limit(&app, disk_file, 20.0, LimitUnit::ReadsPerSecond);
        assert_eq!(
            cgroupfs.io.limits(&app),
            [DiskLimit { limit: disk, device: "8:1".into(), total: 33 }]
        );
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
