//! What the kernel says of block devices: their names, and which are built on others.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use cgmeter_abi::profile::LOOP_MAJOR;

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
