//! Intervals on disk: a folder of numbered files that an agent writes, or one file that `save` has written.
//! `docs/recording.md` has the format.

mod file;
mod folder;
mod page;
mod recorder;
#[cfg(test)]
pub mod tests;

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow};
use cgmeter_model::{Interval, Period};
use tokio::sync::mpsc;

use self::file::FileReader;
pub use self::file::FileWriter;
pub use self::folder::{FolderWriter, RecordSettings};
pub use self::page::{PackedInterval, Page, PageQuery, Unpacked};
pub use self::recorder::Recorder;
use super::{Extent, Followed, POLL_PERIOD, Store};

/// Reads a recording a page at a time. It keeps no file open between two pages, so a slow reader never
/// holds up the agent.
#[derive(Clone)]
pub struct Recording {
    path: PathBuf,
}

impl Recording {
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `None` if the recording has no intervals. A file that cannot be read is an error only if no
    /// other has any.
    pub fn extent(&self) -> Result<Option<Extent>> {
        let mut extents = Vec::new();
        let mut failure = None;
        for (_, path) in self.files()? {
            match read_file(&path, FileReader::extent) {
                Ok(extent) => extents.extend(extent),
                Err(err) => failure = Some(err.context(format!("cannot read {}", path.display()))),
            }
        }
        match (extents.into_iter().reduce(Extent::followed_by), failure) {
            (None, Some(failure)) => Err(failure),
            (extent, _) => Ok(extent),
        }
    }

    /// The first page that `query` asks for. It has no intervals if there are no more.
    pub fn page(&self, query: PageQuery) -> Result<Page> {
        let mut unreadable = Vec::new();
        for (number, path) in self.files()? {
            if number < query.file {
                continue;
            }
            let after = if number == query.file { query.after } else { 0 };
            match read_file(&path, |file| file.page(query.period, after)) {
                Ok(Some(page)) => return Ok(Page { file: number, unreadable, ..page }),
                Ok(None) => {}
                Err(err) => {
                    let name = path.file_name().unwrap_or_default();
                    unreadable.push(format!("{}: {err:#}", name.display()));
                }
            }
        }
        Ok(Page { unreadable, ..Page::default() })
    }

    /// The intervals since `start_unix_ns`, and then each new one.
    pub fn follow(self, start_unix_ns: u64) -> Result<Box<dyn Store>> {
        let (sender, intervals) = mpsc::channel(1);
        let query = PageQuery::first(Period { start_unix_ns, ..Period::ALL });
        let follow = move || self.send_pages(query, &sender);
        thread::Builder::new().name("follow".to_owned()).spawn(follow)?;
        Ok(Box::new(Followed(intervals)))
    }

    /// Sends the intervals of every page from `query` on, and polls for more until the receiver is gone.
    fn send_pages(&self, mut query: PageQuery, sender: &mpsc::Sender<Result<Interval>>) {
        let send = |interval| {
            // It fails only if nobody follows any more, which ends the loop.
            let _ = sender.blocking_send(interval);
        };
        while !sender.is_closed() {
            let page = self.page(query).unwrap_or_else(Page::unreadable);
            for reason in &page.unreadable {
                send(Err(anyhow!("cannot read {reason}")));
            }
            match page.next_query(query) {
                // Every later interval is wanted whatever its time, as the clock may be set back.
                Some(next) => query = PageQuery { period: Period::ALL, ..next },
                None => thread::sleep(POLL_PERIOD),
            }
            let sent = page.unpack(|unpacked| {
                send(match unpacked {
                    Unpacked::Interval(interval) => Ok(*interval),
                    Unpacked::Damaged(_) => Err(anyhow!("a damaged interval was skipped")),
                });
                Ok(())
            });
            if let Err(err) = sent {
                send(Err(err));
            }
        }
    }

    /// The recording's files with their numbers, the oldest first. A saved file has the number 0.
    fn files(&self) -> Result<Vec<(u64, PathBuf)>> {
        let files = match self.path.metadata() {
            Ok(metadata) if metadata.is_dir() => folder::files(&self.path),
            Ok(_) => Ok(vec![(0, self.path.clone())]),
            Err(err) => Err(err),
        };
        files
            .map_err(file::with_remedy)
            .with_context(|| format!("cannot read {}", self.path.display()))
    }
}

/// Opens one file for `read`. `None` if the file is empty or gone.
fn read_file<T>(
    path: &Path,
    read: impl FnOnce(&FileReader) -> Result<Option<T>>,
) -> Result<Option<T>> {
    match FileReader::open(path)? {
        Some(file) => read(&file),
        None => Ok(None),
    }
}
