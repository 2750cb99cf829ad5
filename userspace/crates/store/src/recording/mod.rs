//! Intervals on disk: a folder of numbered files that an agent writes, or one file that `save` has written.
//! `docs/recording.md` has the format.

mod ages;
mod definitions;
mod file;
mod folder;
mod group;
mod page;
mod parts;
mod recorder;
mod room;
mod seal;
mod strangers;
#[cfg(test)]
pub mod tests;
#[cfg(test)]
mod tests_of_limits;
#[cfg(test)]
mod tests_of_room;
#[cfg(test)]
mod tests_of_sealing;
#[cfg(test)]
mod tests_of_strangers;
#[cfg(test)]
mod tests_of_version_1;

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use cgmeter_model::{Interval, Period};
use tokio::sync::mpsc;

use self::file::FileReader;
pub use self::file::FileWriter;
pub use self::folder::{FolderWriter, RecordSettings};
pub use self::page::{MOST_OVERSIZED, PackedInterval, Page, PageQuery, Unpacked};
use self::parts::Listing;
pub use self::recorder::Recorder;
use super::extent::may_be_same_host;
use super::limits::Limits;
use super::{Extent, Followed, POLL_PERIOD, Store};

/// Reads a recording a page at a time. It keeps no file open between two pages, so a slow reader never
/// holds up the agent.
#[derive(Clone)]
pub struct Recording {
    path: PathBuf,
}

/// What a reader finds at a recording's path.
struct Files {
    /// The files to read with their numbers, the oldest first. A saved file has the number 0.
    numbered: Vec<(u64, PathBuf)>,
    /// What looks like a recording and is not read, with its own metadata.
    strangers: Vec<(PathBuf, Metadata)>,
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
        let files = self.files()?;
        for (_, path) in &files.numbered {
            match read_file(path, FileReader::extent) {
                Ok(extent) => extents.extend(extent),
                Err(err) => failure = Some(err.context(format!("cannot read {}", path.display()))),
            }
        }
        let extent = extents.into_iter().reduce(Extent::followed_by);
        if extent.is_none() {
            failure.map_or(Ok(()), Err)?;
            if let Some(skipped) = files.skipped().min() {
                bail!("nothing in {} can be read: {skipped}", self.path.display());
            }
        }
        Ok(extent)
    }

    /// The first page that `query` asks for. It has no intervals if there are no more.
    pub fn page(&self, query: PageQuery) -> Result<Page> {
        let mut unreadable = Vec::new();
        let files = self.files()?;
        if (query.file, query.after) == (0, 0) {
            unreadable.extend(files.skipped());
        }
        for (number, path) in files.numbered {
            if number < query.file {
                continue;
            }
            let after = if number == query.file { query.after } else { 0 };
            match read_file(&path, |file| file.page(PageQuery { after, ..query })) {
                Ok(Some(page)) => return Ok(Page { file: number, unreadable, ..page }),
                Ok(None) => {}
                Err(err) => unreadable.push(named(&path, &format!("{err:#}"))),
            }
        }
        Ok(Page { unreadable, ..Page::default() })
    }

    /// The intervals since `start_unix_ns`, and then each new one.
    pub fn follow(self, start_unix_ns: u64) -> Result<Box<dyn Store>> {
        let (sender, intervals) = mpsc::channel(1);
        let query = PageQuery::first(Period { start_unix_ns, ..Period::ALL });
        // The last host is followed. Only what is recorded from now on may have another name.
        let host = self.extent()?.and_then(|extent| Some(extent.host_for(extent.last)?.to_owned()));
        let last_file = self.files()?.numbered.last().map_or(0, |(number, _)| *number);
        let is_wanted = move |file, interval: &Interval| {
            file > last_file
                || may_be_same_host(interval.schema.node_name.as_deref(), host.as_deref())
        };
        let follow = move || self.send_pages(query, is_wanted, &sender);
        thread::Builder::new().name("follow".to_owned()).spawn(follow)?;
        Ok(Box::new(Followed(intervals)))
    }

    /// Sends the intervals of every page from `query` on, and polls for more until the receiver is gone.
    fn send_pages(
        &self,
        mut query: PageQuery,
        is_wanted: impl Fn(u64, &Interval) -> bool,
        sender: &mpsc::Sender<Result<Interval>>,
    ) {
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
            let sent = page.unpack(Limits::DEFAULT, |unpacked| {
                match unpacked {
                    Unpacked::Interval(interval) if is_wanted(page.file, &interval) => {
                        send(Ok(*interval))
                    }
                    Unpacked::Interval(_) => {}
                    Unpacked::Damaged(_) => send(Err(anyhow!("a damaged interval was skipped"))),
                }
                Ok(())
            });
            if let Err(err) = sent {
                send(Err(err));
            }
        }
    }

    fn files(&self) -> Result<Files> {
        let files = match self.path.metadata() {
            Ok(metadata) if metadata.is_dir() => Listing::of(&self.path).map(Files::in_folder),
            Ok(_) => Ok(Files { numbered: vec![(0, self.path.clone())], strangers: Vec::new() }),
            Err(err) => Err(err),
        };
        files
            .map_err(file::with_remedy)
            .with_context(|| format!("cannot read {}", self.path.display()))
    }
}

impl Files {
    fn in_folder(Listing { parts, strangers }: Listing) -> Self {
        Self {
            numbered: parts.into_iter().map(|part| (part.number, part.path)).collect(),
            strangers,
        }
    }

    /// The name of each stranger, and why it is not read.
    fn skipped(&self) -> impl Iterator<Item = String> {
        self.strangers
            .iter()
            .map(|(path, metadata)| named(path, &strangers::why_skipped(path, metadata)))
    }
}

fn named(path: &Path, reason: &str) -> String {
    format!("{}: {reason}", path.file_name().unwrap_or_default().display())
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
