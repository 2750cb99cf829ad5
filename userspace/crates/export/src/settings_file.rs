//! Reads a small text file of the user's.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};

/// No real settings or certificates come near this, and it ends the read of an endless file.
const LIMIT_BYTES: u64 = 1 << 20;

/// The file's text, without any byte order mark.
pub fn read(path: &Path) -> Result<String> {
    let shown = path.display();
    let mut text = String::new();
    let read =
        File::open(path).and_then(|file| file.take(LIMIT_BYTES + 1).read_to_string(&mut text));
    let length = read.map_err(|err| anyhow!("cannot read {shown}: {err}"))?;
    ensure!(length as u64 <= LIMIT_BYTES, "{shown} is larger than 1 MiB");
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned())
}
