//! What the kernel says of block devices: their names, and which are built on others.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use cgmeter_abi::profile::LOOP_MAJOR;

use super::files;

/// LVM on dm-crypt on RAID has three layers, and few stacks have more.
const DEEPEST_STACK: usize = 8;

pub struct Disks {
    /// The directory that has a link named `major:minor` for each device.
    by_number: PathBuf,
    is_bottom: HashMap<String, bool>,
}

impl Disks {
    pub fn new(sysfs_root: &Path) -> Self {
        Self { by_number: sysfs_root.join("dev/block"), is_bottom: HashMap::new() }
    }

    /// Whether the device `major:minor` is built on no other. The kernel charges the same I/O to
    /// every device in a stack, so only those at the bottom are to be counted.
    pub fn is_bottom(&mut self, device: &str) -> bool {
        if let Some(known) = self.is_bottom.get(device) {
            return *known;
        }
        let is_loop = device.starts_with(&format!("{LOOP_MAJOR}:"));
        let below = fs::read_dir(self.by_number.join(device).join("slaves"));
        let is_on_others = below.is_ok_and(|mut entries| entries.next().is_some());
        let is_bottom = !is_loop && !is_on_others;
        self.is_bottom.insert(device.to_owned(), is_bottom);
        is_bottom
    }
}

/// The host's block devices at one moment, partitions aside.
#[derive(Default)]
pub struct BlockDevices(pub Vec<BlockDevice>);

pub struct BlockDevice {
    pub name: String,
    /// Such as `8:16`.
    pub number: String,
    /// The disks at the bottom of its stack. It is empty if it is built on no other.
    pub built_on: Vec<String>,
    pub has_requests_in_flight: bool,
}

impl BlockDevices {
    pub fn read(sysfs_root: &Path) -> Self {
        let all = sysfs_root.join("block");
        let describe = |name: String| {
            let dir = all.join(&name);
            let in_flight = files::read(dir.join("inflight")).unwrap_or_default();
            Some(BlockDevice {
                number: files::read(dir.join("dev")).ok()?.trim().to_owned(),
                built_on: disks_below(&dir, DEEPEST_STACK),
                has_requests_in_flight: in_flight.split_whitespace().any(|count| count != "0"),
                name,
            })
        };
        Self(names_in(&all).filter_map(describe).collect())
    }

    pub fn named(&self, name: &str) -> Option<&BlockDevice> {
        self.0.iter().find(|device| device.name == name)
    }

    pub fn numbered(&self, number: &str) -> Option<&BlockDevice> {
        self.0.iter().find(|device| device.number == number)
    }
}

impl BlockDevice {
    /// Whether requests to this device end up on the disk with that name.
    pub fn leads_to(&self, disk: &str) -> bool {
        self.name == disk || self.built_on.iter().any(|below| below == disk)
    }
}

/// The disks at the bottom of the stack whose top has the folder `dir` in sysfs.
fn disks_below(dir: &Path, depth: usize) -> Vec<String> {
    let mut disks = Vec::new();
    let Some(depth) = depth.checked_sub(1) else { return disks };
    for name in names_in(&dir.join("slaves")) {
        let Ok(mut below) = dir.join("slaves").join(name).canonicalize() else { continue };
        if below.join("partition").exists() {
            below.pop();
        }
        let further = disks_below(&below, depth);
        if further.is_empty() {
            disks.extend(below.file_name().map(|name| name.to_string_lossy().into_owned()));
        }
        disks.extend(further);
    }
    disks.sort_unstable();
    disks.dedup();
    disks
}

fn names_in(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// The name by which users know the disk that the kernel has this name for.
pub fn visible_name(kernel_name: String) -> String {
    disk_of_nvme_path(&kernel_name).unwrap_or(kernel_name)
}

/// `nvme0c3n1` is the path to the disk `nvme0n1` through controller 3.
fn disk_of_nvme_path(name: &str) -> Option<String> {
    let (subsystem, rest) = name.strip_prefix("nvme")?.split_once('c')?;
    let (_controller, namespace) = rest.split_once('n')?;
    Some(format!("nvme{subsystem}n{namespace}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_path_to_a_disk_has_the_name_of_the_disk() {
        let names = ["sdc", "nvme2n1", "nvme2c0n1", "nvme2c13n1", "nvme2c0n12"];
        let visible = names.map(|name| visible_name(name.to_owned()));
        assert_eq!(visible, ["sdc", "nvme2n1", "nvme2n1", "nvme2n1", "nvme2n12"]);
    }

    #[test]
    fn a_loop_device_is_not_at_the_bottom() {
        let mut disks = Disks::new(tempfile::tempdir().unwrap().path());
        assert_eq!(["7:3", "71:0", "8:7"].map(|disk| disks.is_bottom(disk)), [false, true, true]);
    }
}
