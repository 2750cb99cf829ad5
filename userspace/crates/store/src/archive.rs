//! The past, by the wall clock, wherever it is kept.

use std::cell::RefCell;
use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cgmeter_model::{Interval, Period, WallClock};
use reqwest::Url;
use serde::{Deserialize, Serialize};

use super::recording::{Page, Unpacked};
use super::{Continuity, History, HistoryQuery, PageQuery, Recording, RemoteAgent, Replay};

/// What `--from` names.
#[derive(Clone)]
pub enum Location {
    Agent(Url),
    /// A recording's folder, or a saved file.
    Path(PathBuf),
}

pub struct Archive {
    backend: Backend,
    pub extent: Extent,
    opened: Instant,
}

enum Backend {
    Recording(Recording),
    Agent(RemoteAgent),
    Memory(Rc<RefCell<History>>),
}

/// How far an archive goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub period: Period,
    /// The last interval. It is not the latest by the clock if that has been set back.
    pub last: Period,
    /// For an agent, where the part in its memory starts.
    pub memory_start_unix_ns: Option<u64>,
    /// Why an agent's recording is not included.
    pub unreadable: Option<String>,
}

/// One read in progress.
struct Reader<F> {
    take: F,
    continuity: Continuity,
    /// The positions of the last interval, and of the first that is to come from memory.
    last: Option<Position>,
    memory_start: Option<Position>,
    has_reached_memory: bool,
    is_done: bool,
}

/// An interval's clock, which tells its agent from any other, and its end.
type Position = (WallClock, u64);

impl Archive {
    pub async fn open(location: &Location) -> Result<Self> {
        let (extent, backend) = match location {
            Location::Agent(url) => {
                let agent = RemoteAgent::new(url)?;
                let extent = agent.extent().await?;
                (
                    extent.context("the agent has not finished an interval yet")?,
                    Backend::Agent(agent),
                )
            }
            Location::Path(path) => {
                let recording = Recording::at(path);
                let extent = recording.extent()?;
                let empty = || format!("{} has no recorded intervals", path.display());
                (extent.with_context(empty)?, Backend::Recording(recording))
            }
        };
        Ok(Self { backend, extent, opened: Instant::now() })
    }

    pub fn in_memory(history: Rc<RefCell<History>>) -> Result<Self> {
        let extent = history.borrow().extent().context("no interval has finished yet")?;
        Ok(Self { backend: Backend::Memory(history), extent, opened: Instant::now() })
    }

    /// Whether it is a single file, which will never grow.
    pub fn is_saved_file(&self) -> bool {
        matches!(&self.backend, Backend::Recording(recording) if recording.path().is_file())
    }

    /// Hands `take` each interval that overlaps `period`, in the order in which they were measured.
    pub async fn read(
        &self,
        period: Period,
        take: impl FnMut(Interval) -> Result<ControlFlow<()>>,
    ) -> Result<Continuity> {
        let mut reader = Reader {
            take,
            continuity: Continuity::new(period),
            last: None,
            memory_start: None,
            has_reached_memory: false,
            is_done: false,
        };
        let start_unix_ns = period.start_unix_ns.max(self.extent.period.start_unix_ns);
        let memory_start_unix_ns = self.extent.memory_start_unix_ns.unwrap_or(u64::MAX);
        if period.start_unix_ns < memory_start_unix_ns {
            reader.continuity.unreadable.extend(self.extent.unreadable.clone());
        }
        // What is in memory is taken from there, as the disk may have had to drop some of it.
        let is_in_memory = memory_start_unix_ns < period.end_unix_ns;
        let memory = if is_in_memory {
            self.memory_after(start_unix_ns).await?
        } else {
            Box::new(std::iter::empty())
        };
        let is_wanted =
            |it: &Result<Interval>| !it.as_ref().is_ok_and(|it| !it.period().overlaps(period));
        let mut memory = memory.filter(is_wanted).peekable();
        reader.memory_start = memory.peek().and_then(|first| first.as_ref().ok()).map(position);
        let mut query = (start_unix_ns < memory_start_unix_ns).then(|| PageQuery::first(period));
        while let Some(this) = query.filter(|_| !reader.is_done && !reader.has_reached_memory) {
            let page = self.page(this).await?;
            query = page.next_query(this);
            reader.take_page(page)?;
        }
        while !reader.is_done
            && let Some(interval) = memory.next()
        {
            reader.take_interval(interval?)?;
        }
        reader.continuity.finish();
        Ok(reader.continuity)
    }

    async fn page(&self, query: PageQuery) -> Result<Page> {
        match &self.backend {
            Backend::Recording(recording) => {
                let recording = recording.clone();
                tokio::task::spawn_blocking(move || recording.page(query)).await?
            }
            // What it has in memory is still worth having.
            Backend::Agent(agent) => Ok(agent.page(query).await.unwrap_or_else(Page::unreadable)),
            Backend::Memory(_) => Ok(Page::default()),
        }
    }

    /// It may start a little earlier.
    async fn memory_after(&self, unix_ns: u64) -> Result<Replay> {
        let Extent { last, .. } = self.extent;
        let behind = Duration::from_nanos(Period::new(unix_ns, last.end_unix_ns).ns());
        let since = behind + Duration::from_nanos(last.ns()) + self.opened.elapsed();
        match &self.backend {
            Backend::Recording(_) => Ok(Box::new(std::iter::empty())),
            Backend::Agent(agent) => agent.since(since).await,
            Backend::Memory(history) => Ok(history.borrow().replay(HistoryQuery::Since(since))),
        }
    }
}

impl<F: FnMut(Interval) -> Result<ControlFlow<()>>> Reader<F> {
    fn take_page(&mut self, mut page: Page) -> Result<()> {
        self.continuity.unreadable.extend(std::mem::take(&mut page.unreadable));
        page.unpack(|unpacked| match unpacked {
            _ if self.has_reached_memory => Ok(()),
            Unpacked::Interval(interval) => {
                self.has_reached_memory =
                    is_at_or_after(Some(position(&interval)), self.memory_start);
                if self.has_reached_memory { Ok(()) } else { self.take_interval(*interval) }
            }
            Unpacked::Damaged(period) => {
                self.continuity.add_damage(period);
                Ok(())
            }
        })
    }

    /// An interval comes twice if a write that seemed to fail did not.
    fn take_interval(&mut self, interval: Interval) -> Result<()> {
        if !is_at_or_after(self.last, Some(position(&interval))) && !self.is_done {
            self.last = Some(position(&interval));
            self.continuity.add_interval(interval.period());
            self.is_done = (self.take)(interval)?.is_break();
        }
        Ok(())
    }
}

fn position(interval: &Interval) -> Position {
    (interval.clock, interval.span.end_mono_ns)
}

fn is_at_or_after(one: Option<Position>, other: Option<Position>) -> bool {
    one.zip(other).is_some_and(|(one, other)| one.0 == other.0 && one.1 >= other.1)
}

impl Extent {
    /// Of intervals in the order in which they were measured.
    pub(super) fn of(periods: impl Iterator<Item = Period>) -> Option<Self> {
        let of_one =
            |it| Self { period: it, last: it, memory_start_unix_ns: None, unreadable: None };
        periods.map(of_one).reduce(Self::followed_by)
    }

    pub(super) fn of_memory(periods: impl Iterator<Item = Period>) -> Option<Self> {
        Self::of(periods)
            .map(|it| Self { memory_start_unix_ns: Some(it.period.start_unix_ns), ..it })
    }

    pub fn followed_by(self, later: Self) -> Self {
        Self { period: self.period.union(later.period), ..later }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent(url) => f.write_str(&url.origin().ascii_serialization()),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}
