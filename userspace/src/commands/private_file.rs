//! Makes the output files that can hold the names of processes, which only their owner may read.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

const MODE: u32 = 0o600;

/// The permissions of the group and of others.
const SHARED_BITS: u32 = 0o077;

/// Like [`File::create`]. A file that exists loses its permissions for others before it is emptied.
/// A pipe or a device is left as it is, and so is a file to which the caller has sent our output.
pub fn create(path: &Path) -> Result<File> {
    let file = File::options().write(true).create(true).truncate(false).mode(MODE).open(path);
    let file = file.with_context(|| cannot_write(path))?;
    let metadata = file.metadata().with_context(|| cannot_write(path))?;
    if metadata.is_file() {
        let is_redirection = path.is_symlink() && is_standard_output(&metadata);
        if metadata.mode() & SHARED_BITS != 0 && !is_redirection {
            file.set_permissions(Permissions::from_mode(MODE)).with_context(|| {
                format!(
                    "cannot close {} to other users; remove it, or name another",
                    path.display()
                )
            })?;
        }
        file.set_len(0).with_context(|| cannot_write(path))?;
    }
    Ok(file)
}

/// A new file that can take the place of `path` once it is complete.
pub fn create_replacement(path: &Path) -> Result<NamedTempFile> {
    ensure!(!path.exists() || path.is_file(), "{}: it is not a regular file", cannot_write(path));
    let folder = std::path::absolute(path)?.with_file_name("");
    let file =
        tempfile::Builder::new().permissions(Permissions::from_mode(MODE)).tempfile_in(folder);
    file.with_context(|| cannot_write(path))
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write to {}", path.display())
}

fn is_standard_output(file: &Metadata) -> bool {
    let stdout = io::stdout().as_fd().try_clone_to_owned();
    let stdout = stdout.and_then(|descriptor| File::from(descriptor).metadata());
    stdout.is_ok_and(|stdout| (stdout.dev(), stdout.ino()) == (file.dev(), file.ino()))
}
