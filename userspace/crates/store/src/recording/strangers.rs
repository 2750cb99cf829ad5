//! Says why a file that is taken for a recording is not read.

use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// For each kind of packed file: where its signature is, the signature, and the program that unpacks it.
const PACKED: [(usize, &[u8], &str); 6] = [
    (0, b"\x1f\x8b", "gunzip"),
    (0, b"\xfd7zXZ\0", "unxz"),
    (0, b"\x28\xb5\x2f\xfd", "unzstd"),
    (0, b"BZh", "bunzip2"),
    (0, b"PK\x03\x04", "unzip"),
    (257, b"ustar", "tar"),
];

/// All of the signatures lie within a tar file's first block.
const HEAD_BYTES: u64 = 512;

#[derive(Debug, thiserror::Error)]
pub enum NotARecording {
    /// Unpacked among the other parts, it would be the oldest, and the next to be deleted.
    #[error("it is packed; move it out of any agent's folder, and unpack it with {0}")]
    Packed(&'static str),
    #[error("it is not a cgmeter recording")]
    Foreign,
}

impl NotARecording {
    /// For a regular file that is known to be no recording.
    pub fn of(path: &Path) -> Self {
        unpacker(path).map_or(Self::Foreign, Self::Packed)
    }
}

/// Why an entry of a recording's folder is no part of it. `metadata` is the entry's own.
pub fn why_skipped(path: &Path, metadata: &Metadata) -> String {
    if metadata.is_symlink() {
        "it is a link, which is not followed".to_owned()
    } else if !metadata.is_file() {
        "it is not a regular file".to_owned()
    } else if let Some(program) = unpacker(path) {
        NotARecording::Packed(program).to_string()
    } else {
        "it is not named like a part; give it to --from by itself".to_owned()
    }
}

fn unpacker(path: &Path) -> Option<&'static str> {
    // If it has just been replaced by a FIFO, this must not wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut head = Vec::new();
    file.take(HEAD_BYTES).read_to_end(&mut head).ok()?;
    let (.., program) = PACKED.into_iter().find(|(offset, signature, _)| {
        head.get(*offset..).is_some_and(|rest| rest.starts_with(signature))
    })?;
    Some(program)
}
