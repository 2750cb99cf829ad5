//! Reads the kernel's small text files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Unlike `fs::read_to_string`, it does not ask for a size that these files never have.
/// A byte that is not UTF-8, as in a device's name, is replaced.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// `None` also for the words that stand in for a number, such as `max` and `Unavailable`.
pub fn number(path: impl AsRef<Path>) -> Option<u64> {
    read(path).ok()?.trim().parse().ok()
}

/// Writes a tree of files, for a test to read.
#[cfg(test)]
pub fn write(root: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        let path = root.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
}
