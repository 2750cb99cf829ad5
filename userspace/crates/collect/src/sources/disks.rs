//! What sysfs says of block devices: their names, and which are built on others.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Inside the kernel, a `dev_t` keeps the minor number in this many low bits.
const MINOR_BITS: u32 = 20;

pub struct Disks {
    /// The directory that has a link named `major:minor` for each device.
    by_number: PathBuf,
    is_bottom: HashMap<String, bool>,
}

impl Disks {
    pub fn new(sysfs_root: &Path) -> Self {
        Self { by_number: sysfs_root.join("dev/block"), is_bottom: HashMap::new() }
    }

    /// The name of the device with this kernel `dev_t`, or else its `major:minor`.
    pub fn name(&self, device: u32) -> String {
        let number = format!("{}:{}", device >> MINOR_BITS, device & ((1 << MINOR_BITS) - 1));
        let link = self.by_number.join(&number).read_link().ok();
        link.and_then(|link| Some(link.file_name()?.display().to_string())).unwrap_or(number)
    }

    /// Whether the device `major:minor` is built on no other. The kernel charges the same I/O to
    /// every device in a stack, so only those at the bottom are to be counted.
    pub fn is_bottom(&mut self, device: &str) -> bool {
        if let Some(known) = self.is_bottom.get(device) {
            return *known;
        }
        let below = fs::read_dir(self.by_number.join(device).join("slaves"));
        let is_bottom = !below.is_ok_and(|mut entries| entries.next().is_some());
        self.is_bottom.insert(device.to_owned(), is_bottom);
        is_bottom
    }
}
