//! What one cgroup's files say, in version 1 or 2. Every figure includes its descendants.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use cgmeter_model::Field::{self, *};
use cgmeter_model::{CgroupPath, Usage};

use crate::sources::files;
use crate::sources::limits::UNLIMITED_BYTES;
use crate::workload::Controller;

pub struct Formats {
    pub memory: Option<Controller>,
    pub io: Option<Controller>,
    pub pressure: Option<Controller>,
    pub disks: Disks,
}

/// Tells the devices at the bottom of a stack from those built on them, which the
/// kernel charges for the same I/O.
pub struct Disks {
    by_number: PathBuf,
    is_bottom: HashMap<String, bool>,
}

impl Formats {
    /// Paging since the cgroup was made, and its resident memory.
    pub fn memory(&self, path: &CgroupPath, totals: &mut Usage) -> Option<()> {
        let controller = self.memory.as_ref()?;
        let stat = files::read(controller.dir(path).join("memory.stat")).ok()?;
        let values: Vec<_> = stat.lines().filter_map(|line| line.split_once(' ')).collect();
        let value = |v2_key, v1_key| {
            let wanted = if controller.is_v1 { v1_key } else { v2_key };
            values.iter().find(|(key, _)| *key == wanted)?.1.parse::<u64>().ok()
        };
        let (anon, mapped) =
            (value("anon", "total_rss"), value("file_mapped", "total_mapped_file"));
        let (faults, major) =
            (value("pgfault", "total_pgfault"), value("pgmajfault", "total_pgmajfault"));
        // Version 1 does not count swapping.
        let (pages_in, pages_out) = (value("pswpin", ""), value("pswpout", ""));
        let bytes = |pages: u64| pages.saturating_mul(rustix::param::page_size() as u64);
        totals.set(RssBytes, anon.zip(mapped).map(|(anon, mapped)| anon.saturating_add(mapped)));
        totals.set(MajorFaults, major);
        totals.set(MinorFaults, faults.zip(major).map(|(all, major)| all.saturating_sub(major)));
        totals.set(SwapInBytes, pages_in.map(bytes));
        totals.set(SwapOutBytes, pages_out.map(bytes));
        Some(())
    }

    /// In place of a VM's balloon: the memory limit, and what is left of it.
    pub fn limit(&self, path: &CgroupPath, usage: &mut Usage) -> Option<()> {
        let controller = self.memory.as_ref()?;
        let [limit, current] = match controller.is_v1 {
            true => ["memory.limit_in_bytes", "memory.usage_in_bytes"],
            false => ["memory.max", "memory.current"],
        };
        let dir = controller.dir(path);
        let limit = files::number(dir.join(limit)).filter(|bytes| *bytes < UNLIMITED_BYTES)?;
        usage.set(ActualBytes, limit);
        usage.set(AvailableBytes, limit);
        usage.set(UnusedBytes, limit.saturating_sub(files::number(dir.join(current))?));
        Some(())
    }

    pub fn io(&mut self, path: &CgroupPath, totals: &mut Usage) -> Option<()> {
        let controller = self.io.as_ref()?;
        let dir = controller.dir(path);
        if controller.is_v1 {
            self.io_v1(&dir.join("blkio.throttle.io_serviced_recursive"), [Reads, Writes], totals)?;
            let bytes = dir.join("blkio.throttle.io_service_bytes_recursive");
            return self.io_v1(&bytes, [ReadBytes, WriteBytes], totals);
        }
        let stat = files::read(dir.join("io.stat")).ok()?;
        let keys =
            [("rios", Reads), ("rbytes", ReadBytes), ("wios", Writes), ("wbytes", WriteBytes)];
        keys.iter().for_each(|(_, field)| totals.set(*field, 0));
        for mut words in stat.lines().map(str::split_ascii_whitespace) {
            if words.next().is_some_and(|device| self.disks.is_bottom(device)) {
                for (key, value) in words.filter_map(|word| word.split_once('=')) {
                    if let Some((_, field)) = keys.iter().find(|(wanted, _)| *wanted == key) {
                        totals.increase(*field, value.parse().unwrap_or(0));
                    }
                }
            }
        }
        Some(())
    }

    /// A zero says nothing, as many kernels count only what has a throttling rule.
    fn io_v1(&mut self, file: &Path, [read, write]: [Field; 2], totals: &mut Usage) -> Option<()> {
        for line in files::read(file).ok()?.lines() {
            let words: Vec<_> = line.split(' ').collect();
            if let [device, operation @ ("Read" | "Write"), value] = words[..]
                && let Ok(value @ 1..) = value.parse()
                && self.disks.is_bottom(device)
            {
                totals.increase(if operation == "Read" { read } else { write }, value);
            }
        }
        totals.get(read).or(totals.get(write)).map(drop)
    }

    pub fn pressure(&self, path: &CgroupPath, totals: &mut Usage) -> Option<()> {
        let dir = self.pressure.as_ref()?.dir(path);
        let names = ["cpu.pressure", "memory.pressure", "io.pressure"];
        for (name, some_and_full) in names.into_iter().zip(Field::PRESSURE.chunks(2)) {
            for (line, field) in files::read(dir.join(name)).ok()?.lines().zip(some_and_full) {
                let us: u64 = line.rsplit_once("total=")?.1.parse().ok()?;
                totals.set(*field, us.saturating_mul(1000));
            }
        }
        Some(())
    }
}

impl Disks {
    pub fn new(sysfs_root: &Path) -> Self {
        Self { by_number: sysfs_root.join("dev/block"), is_bottom: HashMap::new() }
    }

    fn is_bottom(&mut self, device: &str) -> bool {
        if let Some(known) = self.is_bottom.get(device) {
            return *known;
        }
        let below = fs::read_dir(self.by_number.join(device).join("slaves"));
        let is_bottom = !below.is_ok_and(|mut entries| entries.next().is_some());
        self.is_bottom.insert(device.to_owned(), is_bottom);
        is_bottom
    }
}
