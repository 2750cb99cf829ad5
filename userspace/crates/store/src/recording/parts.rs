//! The names of a recording's files, and what else may be found in its folder. Only a regular file
//! with a part's very name is a part. No link is followed.

use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

const PREFIX: &str = "part-";
const EXTENSION: &str = ".cgmeter";
const JOURNAL_SUFFIX: &str = "-journal";

#[derive(Default)]
pub struct Listing {
    /// The oldest comes first.
    pub parts: Vec<Part>,
    /// The entries that are no parts, though their names make them look like recordings.
    pub strangers: Vec<(PathBuf, Metadata)>,
}

pub struct Part {
    pub number: u64,
    pub path: PathBuf,
    pub metadata: Metadata,
}

impl Listing {
    pub fn of(folder: &Path) -> io::Result<Self> {
        let mut listing = Self::default();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if !name.contains(EXTENSION) || name.ends_with(JOURNAL_SUFFIX) {
                continue;
            }
            let metadata = match entry.metadata() {
                // It has just been removed to make room.
                Err(err) if err.kind() == io::ErrorKind::NotFound => continue,
                metadata => metadata?,
            };
            let path = entry.path();
            match number_in(&path) {
                Some(number) if metadata.is_file() && name == file_name(number) => {
                    listing.parts.push(Part { number, path, metadata });
                }
                _ => listing.strangers.push((path, metadata)),
            }
        }
        listing.parts.sort_by_key(|part| part.number);
        Ok(listing)
    }

    /// The highest number that a part has, or that one had before it was packed or renamed.
    pub fn last_number(&self) -> u64 {
        let files = self.strangers.iter().filter(|(_, metadata)| metadata.is_file());
        // No agent gets further than this, and a made-up name must not use up the numbers.
        let former = files.filter_map(|(path, _)| u32::try_from(number_in(path)?).ok());
        self.parts.iter().map(|part| part.number).chain(former.map(u64::from)).max().unwrap_or(0)
    }
}

/// The first number after `last` for which neither a part's name nor its journal's is taken.
pub fn next_free(folder: &Path, last: u64) -> Option<(u64, PathBuf)> {
    let mut paths = (last.checked_add(1)?..=u64::MAX).map(|n| (n, folder.join(file_name(n))));
    paths.find(|(_, path)| {
        path.symlink_metadata().is_err() && journal_of(path).symlink_metadata().is_err()
    })
}

/// Where SQLite keeps the rollback journal of the database at `path`.
pub fn journal_of(path: &Path) -> PathBuf {
    let mut journal = path.as_os_str().to_owned();
    journal.push(JOURNAL_SUFFIX);
    journal.into()
}

pub fn remove(path: &Path) -> io::Result<()> {
    // There is a journal only if a commit was cut short.
    let _ = fs::remove_file(journal_of(path));
    match fs::remove_file(path) {
        Err(err) if err.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn file_name(number: u64) -> String {
    format!("{PREFIX}{number:06}{EXTENSION}")
}

/// The number in a name that starts like a part's, such as `part-000007.cgmeter.gz`.
fn number_in(path: &Path) -> Option<u64> {
    let (digits, _) = path.file_name()?.to_str()?.strip_prefix(PREFIX)?.split_once(EXTENSION)?;
    digits.parse().ok()
}
