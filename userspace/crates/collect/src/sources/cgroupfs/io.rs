//! The files of the `io` controller, which version 1 calls `blkio`: block requests and their limits.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use cgmeter_model::{CgroupPath, Field, Limit, LimitUnit, Usage};

use super::{CgroupDir, limit};
use crate::workload::Controller;

const V2_LIMIT_FILE: &str = "io.max";
const V2_STAT_FILE: &str = "io.stat";
const LATENCY_FILE: &str = "io.latency";
const COST_FILE: &str = "io.cost.qos";
const V1_REQUESTS_FILE: &str = "blkio.throttle.io_serviced_recursive";
const V1_BYTES_FILE: &str = "blkio.throttle.io_service_bytes_recursive";

/// The most cgroups at one level that are searched for a target of latency.
const MOST_PEERS: usize = 256;

/// Something that the controller counts for each device and can limit, and where each version keeps it.
struct Quantity {
    field: Field,
    unit: LimitUnit,
    v2_limit_key: &'static str,
    v2_stat_key: &'static str,
    v1_limit_file: &'static str,
    v1_stat_file: &'static str,
    v1_stat_key: &'static str,
}

const QUANTITIES: [Quantity; 4] = [
    Quantity {
        field: Field::Reads,
        unit: LimitUnit::ReadsPerSecond,
        v2_limit_key: "riops",
        v2_stat_key: "rios",
        v1_limit_file: "blkio.throttle.read_iops_device",
        v1_stat_file: V1_REQUESTS_FILE,
        v1_stat_key: "Read",
    },
    Quantity {
        field: Field::Writes,
        unit: LimitUnit::WritesPerSecond,
        v2_limit_key: "wiops",
        v2_stat_key: "wios",
        v1_limit_file: "blkio.throttle.write_iops_device",
        v1_stat_file: V1_REQUESTS_FILE,
        v1_stat_key: "Write",
    },
    Quantity {
        field: Field::ReadBytes,
        unit: LimitUnit::ReadBytesPerSecond,
        v2_limit_key: "rbps",
        v2_stat_key: "rbytes",
        v1_limit_file: "blkio.throttle.read_bps_device",
        v1_stat_file: V1_BYTES_FILE,
        v1_stat_key: "Read",
    },
    Quantity {
        field: Field::WriteBytes,
        unit: LimitUnit::WriteBytesPerSecond,
        v2_limit_key: "wbps",
        v2_stat_key: "wbytes",
        v1_limit_file: "blkio.throttle.write_bps_device",
        v1_stat_file: V1_BYTES_FILE,
        v1_stat_key: "Write",
    },
];

#[derive(Clone)]
pub struct IoFiles(pub(super) Option<Controller>);

#[derive(Debug, PartialEq)]
pub struct DiskLimit {
    pub limit: Limit,
    /// The device, as `major:minor`.
    pub device: String,
    /// The cgroup's running total of the requests or bytes whose rate is limited.
    pub total: u64,
}

/// One figure of one device.
struct Entry<'a> {
    device: &'a str,
    key: &'a str,
    value: u64,
}

impl IoFiles {
    /// Sets in `totals` a cgroup's requests and bytes since it was made, summed over the devices
    /// for which `is_counted` holds.
    pub fn read_totals(
        &self,
        path: &CgroupPath,
        is_counted: impl FnMut(&str) -> bool,
        totals: &mut Usage,
    ) -> Option<()> {
        let dir = CgroupDir::of(&self.0, path)?;
        if dir.is_v1 {
            v1_totals(&dir, is_counted, totals)
        } else {
            v2_totals(&dir, is_counted, totals)
        }
    }

    /// Every limit of a cgroup and of its ancestors, innermost first.
    pub fn limits(&self, path: &CgroupPath) -> Vec<DiskLimit> {
        let mut limits = Vec::new();
        for cgroup in path.ancestors() {
            match CgroupDir::of(&self.0, &cgroup) {
                Some(dir) if dir.is_v1 => add_v1_limits(&dir, &cgroup, &mut limits),
                Some(dir) => add_v2_limits(&dir, &cgroup, &mut limits),
                None => break,
            }
        }
        limits
    }

    /// The bytes that a cgroup has ever read and written, by the device's number.
    pub fn bytes_by_device(&self, path: &CgroupPath) -> HashMap<String, u64> {
        let mut bytes = HashMap::new();
        let Some(dir) = CgroupDir::of(&self.0, path) else { return bytes };
        let stat =
            dir.read(if dir.is_v1 { V1_BYTES_FILE } else { V2_STAT_FILE }).unwrap_or_default();
        for Entry { device, key, value } in v1_entries(&stat).chain(v2_entries(&stat)) {
            if ["Read", "Write", "rbytes", "wbytes"].contains(&key) {
                let sum: &mut u64 = bytes.entry(device.to_owned()).or_default();
                *sum = sum.saturating_add(value);
            }
        }
        bytes
    }

    /// The settings of `io.latency` and `io.cost` that can hold a cgroup back, each with its device.
    /// A target holds back the peers of the cgroup that has it. The strictest comes first.
    pub fn controller_settings(&self, path: &CgroupPath) -> Vec<(String, Limit)> {
        let mut settings = Vec::new();
        for level in path.ancestors() {
            let parent = level.ancestors().nth(1).unwrap_or_else(CgroupPath::root);
            for peer in self.children(&parent).into_iter().filter(|peer| *peer != level) {
                let targets = self.read(&peer, LATENCY_FILE);
                for Entry { device, value: target_us, .. } in v2_entries(&targets) {
                    let target_s = target_us as f64 / 1e6;
                    let target = limit(&peer, LATENCY_FILE, target_s, LimitUnit::LatencySeconds);
                    settings.push((device.to_owned(), target));
                }
            }
        }
        settings.sort_by(|(_, a), (_, b)| a.amount.total_cmp(&b.amount));

        let root = CgroupPath::root();
        for line in self.read(&root, COST_FILE).lines().filter(|line| line.contains(" enable=1")) {
            let mut words = line.split(' ');
            if let Some(device) = words.next()
                && let Some(most) = words.find_map(|word| word.strip_prefix("max=")?.parse().ok())
            {
                settings
                    .push((device.to_owned(), limit(&root, COST_FILE, most, LimitUnit::Percent)));
            }
        }
        settings
    }

    fn read(&self, path: &CgroupPath, file: &str) -> String {
        CgroupDir::of(&self.0, path).and_then(|dir| dir.read(file)).unwrap_or_default()
    }

    fn children(&self, path: &CgroupPath) -> Vec<CgroupPath> {
        let Some(CgroupDir { dir, .. }) = CgroupDir::of(&self.0, path) else { return Vec::new() };
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let cgroups = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        cgroups.take(MOST_PEERS).map(|entry| path.join(entry.file_name().as_bytes())).collect()
    }
}

fn v2_totals(
    dir: &CgroupDir,
    mut is_counted: impl FnMut(&str) -> bool,
    totals: &mut Usage,
) -> Option<()> {
    let stat = dir.read(V2_STAT_FILE)?;
    for quantity in &QUANTITIES {
        totals.set(quantity.field, 0);
    }
    for Entry { device, key, value } in v2_entries(&stat) {
        if let Some(quantity) = QUANTITIES.iter().find(|quantity| quantity.v2_stat_key == key)
            && is_counted(device)
        {
            totals.increase(quantity.field, value);
        }
    }
    Some(())
}

/// A zero is left absent, since many kernels count only on devices that have a throttling rule.
fn v1_totals(
    dir: &CgroupDir,
    mut is_counted: impl FnMut(&str) -> bool,
    totals: &mut Usage,
) -> Option<()> {
    for file in [V1_REQUESTS_FILE, V1_BYTES_FILE] {
        let mut has_any = false;
        for Entry { device, key, value } in v1_entries(&dir.read(file)?) {
            let is_this_entry =
                |quantity: &&Quantity| quantity.v1_stat_file == file && quantity.v1_stat_key == key;
            if let Some(quantity) = QUANTITIES.iter().find(is_this_entry)
                && value != 0
                && is_counted(device)
            {
                totals.increase(quantity.field, value);
                has_any = true;
            }
        }
        // With no requests there are no bytes to read.
        if !has_any {
            return None;
        }
    }
    Some(())
}

fn add_v2_limits(dir: &CgroupDir, cgroup: &CgroupPath, limits: &mut Vec<DiskLimit>) {
    let Some(rules) = dir.read(V2_LIMIT_FILE) else { return };
    let stat = LazyCell::new(|| dir.read(V2_STAT_FILE).unwrap_or_default());
    for quantity in &QUANTITIES {
        for rule in v2_entries(&rules).filter(|rule| rule.key == quantity.v2_limit_key) {
            limits.push(DiskLimit {
                limit: limit(cgroup, V2_LIMIT_FILE, rule.value as f64, quantity.unit),
                device: rule.device.to_owned(),
                total: total_of(v2_entries(&stat), rule.device, quantity.v2_stat_key),
            });
        }
    }
}

fn add_v1_limits(dir: &CgroupDir, cgroup: &CgroupPath, limits: &mut Vec<DiskLimit>) {
    for quantity in &QUANTITIES {
        let Some(rules) = dir.read(quantity.v1_limit_file) else { continue };
        let stat = LazyCell::new(|| dir.read(quantity.v1_stat_file).unwrap_or_default());
        for rule in v1_entries(&rules) {
            limits.push(DiskLimit {
                limit: limit(cgroup, quantity.v1_limit_file, rule.value as f64, quantity.unit),
                device: rule.device.to_owned(),
                total: total_of(v1_entries(&stat), rule.device, quantity.v1_stat_key),
            });
        }
    }
}

fn total_of<'a>(mut entries: impl Iterator<Item = Entry<'a>>, device: &str, key: &str) -> u64 {
    entries.find(|entry| entry.device == device && entry.key == key).map_or(0, |entry| entry.value)
}

/// Parses lines of `DEVICE KEY=VALUE KEY=VALUE ...`. A value that is no number, such as `max`, is skipped.
fn v2_entries(text: &str) -> impl Iterator<Item = Entry<'_>> {
    text.lines().filter_map(|line| line.split_once(' ')).flat_map(|(device, pairs)| {
        pairs.split_ascii_whitespace().filter_map(move |pair| {
            let (key, value) = pair.split_once('=')?;
            Some(Entry { device, key, value: value.parse().ok()? })
        })
    })
}

/// Parses lines of `DEVICE KEY VALUE`. A file of limits has `DEVICE VALUE`, and the key is then empty.
fn v1_entries(text: &str) -> impl Iterator<Item = Entry<'_>> {
    text.lines().filter_map(|line| {
        let (device, rest) = line.split_once(' ')?;
        let (key, value) = rest.split_once(' ').unwrap_or(("", rest));
        Some(Entry { device, key, value: value.parse().ok()? })
    })
}
