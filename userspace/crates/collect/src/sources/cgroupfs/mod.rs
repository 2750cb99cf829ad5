//! The names and formats of the files that a cgroup's controllers keep, in version 1 and 2.
//!
//! Each call reads the files afresh and nothing is remembered, so callers take their own deltas.
//! A cgroup's figures include those of its descendants. A file that is missing or malformed gives
//! `None` or nothing, since a cgroup can be removed at any moment.

mod cpu;
mod freezer;
mod io;
mod memory;
mod pressure;

use std::path::PathBuf;

use cgmeter_model::{CgroupPath, Limit, LimitUnit, V1Controllers};

pub use self::cpu::{CpuFiles, Throttling};
pub use self::freezer::FreezerFiles;
pub use self::io::{DiskLimit, IoFiles};
pub use self::memory::{MemoryFiles, MemoryLimit, RefaultTotal, UNLIMITED_BYTES, pages_to_bytes};
pub use self::pressure::PressureFiles;
use crate::workload::{Controller, Hierarchy};

/// The files of each controller. On a hybrid host they can be of different versions.
#[derive(Clone)]
pub struct CgroupFs {
    pub cpu: CpuFiles,
    pub memory: MemoryFiles,
    pub io: IoFiles,
    pub pressure: PressureFiles,
    pub freezer: FreezerFiles,
}

impl CgroupFs {
    pub fn new(hierarchy: &Hierarchy) -> Self {
        Self {
            cpu: CpuFiles(hierarchy.controller("cpu")),
            memory: MemoryFiles(hierarchy.controller("memory")),
            io: IoFiles(hierarchy.controller("io")),
            pressure: PressureFiles(hierarchy.unified()),
            freezer: FreezerFiles { v1: hierarchy.controller("freezer"), v2: hierarchy.unified() },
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
            pressure: PressureFiles(controller.clone()),
            freezer: FreezerFiles { v1: controller.clone(), v2: controller },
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
    Limit { cgroup: cgroup.clone(), file: file.to_owned(), amount, unit, period_us: None }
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

        let quota = Limit {
            period_us: Some(100_000),
            ..limit(&"/pod".into(), cpu_file, 0.5, LimitUnit::Cpus)
        };
        assert_eq!(cgroupfs.cpu.exhausted_quotas(&app), [(quota, 3)]);
        let memory = limit(&app, memory_file, 4096.0, LimitUnit::Bytes);
        let [found] = &cgroupfs.memory.limits(&app, false)[..] else { panic!("not one limit") };
        assert_eq!((&found.limit, found.used_bytes), (&memory, 4000));
        assert_eq!((found.state.reclaims, found.state.ooms), (Some(12), (!is_v1).then_some(1)));
        assert_eq!(cgroupfs.memory.refaults(&app), Some(RefaultTotal::Counted(pages_to_bytes(7))));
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
            ("pod/app/memory.events.local", "high 12\nmax 4\noom 1\noom_kill 0\n"),
            ("pod/app/io.max", "8:1 rbps=max wbps=max riops=20 wiops=max\n"),
            ("pod/app/io.stat", "8:16 rbytes=1 rios=2\n8:1 rbytes=4096 wbytes=0 rios=33 wios=0\n"),
        ];
        check(false, &contents, ["cpu.max", "memory.high", "io.max"]);
    }

    #[test]
    fn without_a_count_refaults_are_bounded_by_turnover_and_by_the_hosts_own() {
        let root = tempfile::tempdir().unwrap();
        let total = |pages_in: u64, pages_out: u64| {
            let stat = format!("total_pgpgin {pages_in}\ntotal_pgpgout {pages_out}\n");
            files::write(root.path(), &[("app/memory.stat", &stat)]);
            CgroupFs::at(root.path(), true).memory.refaults(&"/app".into()).unwrap()
        };
        let before = total(10, 10);
        let pages = |now: RefaultTotal, host_pages| {
            now.bytes_since(before, Some(host_pages)).unwrap() / pages_to_bytes(1)
        };
        // It thrashes, it streams a file that it has never read, and it fills its cache.
        let found = [pages(total(60, 60), 90), pages(total(60, 60), 0), pages(total(60, 10), 90)];
        assert_eq!(found, [50, 0, 0]);
    }

    #[test]
    fn a_controllers_setting_is_the_strictest_target_of_a_peer_or_the_hosts_cost_model() {
        let root = tempfile::tempdir().unwrap();
        let contents = [
            ("io.cost.qos", "8:0 enable=0 max=100.00\n8:16 enable=1 min=1.00 max=40.50\n"),
            ("batch/job/io.latency", ""),
            ("batch/io.latency", "8:0 target=1000\n"),
            ("db/io.latency", "8:0 target=2000\n"),
            ("web/io.latency", "8:0 target=9000\n"),
        ];
        files::write(root.path(), &contents);
        let settings =
            CgroupFs::at(root.path(), false).io.controller_settings(&"/batch/job".into());
        let expected = [
            (
                "8:0".to_owned(),
                limit(&"/db".into(), "io.latency", 0.002, LimitUnit::LatencySeconds),
            ),
            (
                "8:0".to_owned(),
                limit(&"/web".into(), "io.latency", 0.009, LimitUnit::LatencySeconds),
            ),
            ("8:16".to_owned(), limit(&"/".into(), "io.cost.qos", 40.5, LimitUnit::Percent)),
        ];
        assert_eq!(settings, expected);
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
