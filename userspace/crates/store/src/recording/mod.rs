//! Intervals on disk: a folder of numbered files that an agent writes, or one file that `save` has cut.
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
use cgmeter_model::Period;
use tokio::sync::mpsc;

use self::file::FileReader;
pub use self::file::FileWriter;
pub use self::folder::FolderWriter;
pub use self::folder::RecordSettings;
pub use self::page::{Page, PageQuery, Unpacked};
pub use self::recorder::Recorder;
use super::{Extent, Followed, POLL_PERIOD, Store};

/// It holds nothing open between two pages, so a slow reader never holds up the agent.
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

    /// `None` if it has no intervals. It fails if it has only files that cannot be read.
    pub fn extent(&self) -> Result<Option<Extent>> {
        let (mut extents, mut failure) = (Vec::new(), None);
        for (_, path) in self.files()? {
            match FileReader::open(&path).and_then(|file| file.map_or(Ok(None), |it| it.extent())) {
                Ok(extent) => extents.extend(extent),
                Err(err) => failure = Some(err.context(format!("cannot read {}", path.display()))),
            }
        }
        match (extents.into_iter().reduce(Extent::followed_by), failure) {
            (None, Some(failure)) => Err(failure),
            (extent, _) => Ok(extent),
        }
    }

    pub fn page(&self, query: PageQuery) -> Result<Page> {
        let mut unreadable = Vec::new();
        for (number, path) in self.files()?.into_iter().filter(|(number, _)| *number >= query.file)
        {
            let after = if number == query.file { query.after } else { 0 };
            let read = |file: FileReader| file.page(query.period, after);
            match FileReader::open(&path).and_then(|file| file.map_or(Ok(None), read)) {
                Ok(Some(page)) => return Ok(Page { file: number, unreadable, ..page }),
                Ok(None) => {}
                Err(err) => unreadable
                    .push(format!("{}: {err:#}", path.file_name().unwrap_or_default().display())),
            }
        }
        Ok(Page { unreadable, ..Page::default() })
    }

    /// The intervals since `start_unix_ns`, and then each new one.
    pub fn follow(self, start_unix_ns: u64) -> Result<Box<dyn Store>> {
        let (sender, intervals) = mpsc::channel(1);
        let mut query = PageQuery::first(Period { start_unix_ns, ..Period::ALL });
        let follow = move || {
            while !sender.is_closed() {
                // It fails only if nobody follows any more.
                let send = |interval| drop(sender.blocking_send(interval));
                let page = self.page(query).unwrap_or_else(Page::unreadable);
                page.unreadable
                    .iter()
                    .for_each(|reason| send(Err(anyhow!("cannot read {reason}"))));
                match page.next_query(query) {
                    // From here on the order of writing decides, as the clock may be set back.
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
                sent.unwrap_or_else(|err| send(Err(err)));
            }
        };
        thread::Builder::new().name("follow".to_owned()).spawn(follow)?;
        Ok(Box::new(Followed(intervals)))
    }

    /// Each with its number, the oldest first.
    fn files(&self) -> Result<Vec<(u64, PathBuf)>> {
        let is_folder = self.path.metadata().map(|metadata| metadata.is_dir());
        let files = is_folder.and_then(|is_folder| match is_folder {
            true => folder::files(&self.path),
            false => Ok(vec![(0, self.path.clone())]),
        });
        files
            .map_err(file::with_remedy)
            .with_context(|| format!("cannot read {}", self.path.display()))
    }
}
