//! What the kernel says of block devices: their names, and which are built on others.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use cgmeter_abi::profile::{LOOP_MAJOR, MINOR_BITS};

pub struct Disks {
    /// The directory that has a link named `major:minor` for each device that is not hidden.
    by_number: PathBuf,
    /// The one file that has the numbers of hidden devices too.
    diskstats: PathBuf,
    is_bottom: HashMap<String, bool>,
}

impl Disks {
    pub fn new(sysfs_root: &Path) -> Self {
        Self {
            by_number: sysfs_root.join("dev/block"),
            diskstats: "/proc/diskstats".into(),
            is_bottom: HashMap::new(),
        }
    }

    /// The name of the disk with this kernel `dev_t`, or else its `major:minor`. Each path to an NVMe
    /// disk is a hidden device, and has the name of the disk that it leads to.
    pub fn name(&self, device: u32) -> String {
        let major = (device >> MINOR_BITS).to_string();
        let minor = (device & ((1 << MINOR_BITS) - 1)).to_string();
        let number = format!("{major}:{minor}");
        let link = self.by_number.join(&number).read_link().ok();
        let listed = link.and_then(|link| Some(link.file_name()?.display().to_string()));
        listed.or_else(|| self.hidden_name(&major, &minor)).unwrap_or(number)
    }

    fn hidden_name(&self, major: &str, minor: &str) -> Option<String> {
        let diskstats = fs::read_to_string(&self.diskstats).ok()?;
        let name = diskstats.lines().find_map(|line| {
            let mut words = line.split_ascii_whitespace();
            if (words.next()?, words.next()?) == (major, minor) { words.next() } else { None }
        })?;
        Some(disk_of_nvme_path(name).unwrap_or_else(|| name.to_owned()))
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

/// `nvme0c3n1` is the path to the disk `nvme0n1` through controller 3.
fn disk_of_nvme_path(name: &str) -> Option<String> {
    let (subsystem, rest) = name.strip_prefix("nvme")?.split_once('c')?;
    let (_controller, namespace) = rest.split_once('n')?;
    Some(format!("nvme{subsystem}n{namespace}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::files;

    #[test]
    fn every_path_to_a_disk_has_the_name_of_the_disk() {
        let dir = tempfile::tempdir().unwrap();
        let diskstats = " 259  0 nvme2c0n1 4 0\n 259  10 nvme2c13n1 0 0\n 259  1 nvme2c0n12 0 0\n";
        files::write(dir.path(), &[("diskstats", diskstats), ("dev/block/.keep", "")]);
        std::os::unix::fs::symlink("../../block/sdb", dir.path().join("dev/block/8:16")).unwrap();
        let disks = Disks { diskstats: dir.path().join("diskstats"), ..Disks::new(dir.path()) };
        let names = [(8, 16), (259, 0), (259, 10), (259, 1), (259, 2)]
            .map(|(major, minor)| disks.name((major << MINOR_BITS) | minor));
        assert_eq!(names, ["sdb", "nvme2n1", "nvme2n1", "nvme2n12", "259:2"]);
    }

    #[test]
    fn a_loop_device_is_not_at_the_bottom() {
        let mut disks = Disks::new(tempfile::tempdir().unwrap().path());
        assert_eq!(["7:3", "71:0", "8:7"].map(|disk| disks.is_bottom(disk)), [false, true, true]);
    }
}
