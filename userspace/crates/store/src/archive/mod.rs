//! Reads a period of the past from a recording, from an agent, or from this process's own history.

mod samples;

use std::cell::RefCell;
use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cgmeter_model::{Interval, Period, WallClock};
use reqwest::Url;

use super::extent::{first_version, may_be_same_host};
use super::limits::Limits;
use super::recording::{MOST_OVERSIZED, Page, Unpacked};
use super::{
    Continuity, Credential, Extent, History, HistoryQuery, PageQuery, Recording, RemoteAgent,
    Replay,
};

/// What `--from` names.
#[derive(Clone)]
pub enum Location {
    Agent(Url, Credential),
    /// A recording's folder, or a saved file.
    Path(PathBuf),
}

pub struct Archive {
    backend: Backend,
    pub extent: Extent,
    opened_at: Instant,
}

enum Backend {
    Recording(Recording),
    Agent(RemoteAgent),
    Memory(Rc<RefCell<History>>),
}

/// One read in progress.
struct Reader<F> {
    take: F,
    continuity: Continuity,
    /// The position of the last interval that was taken.
    last: Option<Position>,
    /// The position of the first interval that is to come from memory.
    memory_start: Option<Position>,
    /// Whether the recording has been read up to `memory_start`.
    has_reached_memory: bool,
    /// The number of the last file that had blocks beyond the limits, and how many it had.
    oversized: (u64, usize),
    /// Whether `take` has asked for no more.
    is_done: bool,
}

/// Where an interval is in the sequence that one agent measured.
#[derive(Clone, Copy)]
struct Position {
    /// Each run of an agent has a clock of its own, so this tells the runs apart.
    clock: WallClock,
    end_mono_ns: u64,
}

impl Archive {
    pub async fn open(location: &Location) -> Result<Self> {
        let (extent, backend) = match location {
            Location::Agent(url, credential) => {
                let agent = RemoteAgent::new(url, credential)?;
                let extent = agent.extent().await?;
                let extent = extent.context("the agent has not finished an interval yet")?;
                (extent, Backend::Agent(agent))
            }
            Location::Path(path) => {
                let recording = Recording::at(path);
                let extent = recording.extent()?;
                let empty = || format!("{} has no recorded intervals", path.display());
                (extent.with_context(empty)?, Backend::Recording(recording))
            }
        };
        Ok(Self { backend, extent, opened_at: Instant::now() })
    }

    pub fn in_memory(history: Rc<RefCell<History>>) -> Result<Self> {
        let extent = history.borrow().extent().context("no interval has finished yet")?;
        Ok(Self { backend: Backend::Memory(history), extent, opened_at: Instant::now() })
    }

    /// Whether the archive is a single file, which will never grow.
    pub fn is_saved_file(&self) -> bool {
        matches!(&self.backend, Backend::Recording(recording) if recording.path().is_file())
    }

    /// Hands `take` each interval that overlaps `period`, in the order in which they were measured.
    /// They are all of one host.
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
            oversized: (0, 0),
            is_done: false,
        };
        reader.continuity.host = self.extent.host_for(period).map(str::to_owned);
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
        let is_wanted = |interval: &Result<Interval>| match interval {
            Ok(interval) => interval.period().overlaps(period),
            Err(_) => true,
        };
        let mut memory = memory.filter(is_wanted).peekable();
        if let Some(Ok(first)) = memory.peek() {
            reader.memory_start = Some(Position::of(first));
        }
        if start_unix_ns < memory_start_unix_ns {
            let mut query = self.first_query(period);
            while !reader.is_done && !reader.has_reached_memory {
                let page = self.page(query).await?;
                let next_query = page.next_query(query);
                let is_crafted = reader.take_page(page)?.is_break();
                let Some(next_query) = next_query else { break };
                query = next_query;
                if is_crafted {
                    query.after = i64::MAX;
                }
            }
        }
        while !reader.is_done
            && let Some(interval) = memory.next()
        {
            reader.take_interval(interval?)?;
        }
        let mut continuity = reader.continuity;
        continuity.finish();
        let host = continuity.host.as_deref();
        continuity.other_hosts = self.extent.hosts.clone();
        continuity.other_hosts.retain(|other| !may_be_same_host(other.name.as_deref(), host));
        Ok(continuity)
    }

    fn first_query(&self, period: Period) -> PageQuery {
        PageQuery { version: self.extent.version, ..PageQuery::first(period) }
    }

    async fn page(&self, query: PageQuery) -> Result<Page> {
        match &self.backend {
            Backend::Recording(recording) => {
                let recording = recording.clone();
                tokio::task::spawn_blocking(move || recording.page(query)).await?
            }
            // If the agent's recording cannot be read, its memory is still worth reading.
            Backend::Agent(agent) => Ok(agent.page(query).await.unwrap_or_else(Page::unreadable)),
            Backend::Memory(_) => Ok(Page::default()),
        }
    }

    /// Some intervals in memory, among which is the first that ends after each of the sorted times.
    async fn memory_first_after(&self, times_unix_ns: &[u64]) -> Result<Replay> {
        match &self.backend {
            Backend::Agent(agent) if self.extent.version > first_version() => {
                agent.first_after(times_unix_ns).await
            }
            Backend::Memory(history) => {
                Ok(history.borrow().replay(HistoryQuery::FirstAfter(times_unix_ns.to_vec())))
            }
            _ => self.memory_after(times_unix_ns.first().copied().unwrap_or(u64::MAX)).await,
        }
    }

    /// The intervals in memory from `unix_ns` on. They may start a little earlier.
    async fn memory_after(&self, unix_ns: u64) -> Result<Replay> {
        let last = self.extent.last;
        let behind = Duration::from_nanos(Period::new(unix_ns, last.end_unix_ns).ns());
        // A history is asked for a time back from its newest interval, which has moved on since it was opened.
        let since = behind + Duration::from_nanos(last.ns()) + self.opened_at.elapsed();
        match &self.backend {
            Backend::Recording(_) => Ok(Box::new(std::iter::empty())),
            Backend::Agent(agent) => agent.since(since).await,
            Backend::Memory(history) => Ok(history.borrow().replay(HistoryQuery::Since(since))),
        }
    }
}

impl<F: FnMut(Interval) -> Result<ControlFlow<()>>> Reader<F> {
    /// Returns `Break` if the rest of the page's file must be skipped.
    fn take_page(&mut self, mut page: Page) -> Result<ControlFlow<()>> {
        self.continuity.unreadable.extend(std::mem::take(&mut page.unreadable));
        let oversized = page.unpack(Limits::DEFAULT, |unpacked| {
            if self.has_reached_memory {
                return Ok(());
            }
            match unpacked {
                Unpacked::Interval(interval) => {
                    let position = Position::of(&interval);
                    if self.memory_start.is_some_and(|start| position.is_at_or_after(start)) {
                        self.has_reached_memory = true;
                    } else {
                        self.take_interval(*interval)?;
                    }
                }
                Unpacked::Damaged(period) => self.continuity.add_damage(period),
            }
            Ok(())
        })?;
        let (file, earlier) = self.oversized;
        let in_file = oversized.len() + if file == page.file { earlier } else { 0 };
        self.oversized = (page.file, in_file);
        self.continuity.unreadable.extend(oversized.iter().map(ToString::to_string));
        if in_file < MOST_OVERSIZED {
            return Ok(ControlFlow::Continue(()));
        }
        let reason = "the rest of a file is skipped, as it has too many such blocks";
        self.continuity.unreadable.insert(reason.to_owned());
        Ok(ControlFlow::Break(()))
    }

    fn take_interval(&mut self, interval: Interval) -> Result<()> {
        let host = &interval.schema.node_name;
        if self.continuity.host.is_none() {
            self.continuity.host.clone_from(host);
        }
        if !may_be_same_host(host.as_deref(), self.continuity.host.as_deref()) {
            return Ok(());
        }
        let position = Position::of(&interval);
        // A recording has an interval twice if a write that seemed to fail did not.
        let is_repeat = self.last.is_some_and(|last| last.is_at_or_after(position));
        if !is_repeat && !self.is_done {
            self.last = Some(position);
            self.continuity.add_interval(&interval);
            self.is_done = (self.take)(interval)?.is_break();
        }
        Ok(())
    }
}

impl Position {
    fn of(interval: &Interval) -> Self {
        Self { clock: interval.clock, end_mono_ns: interval.span.end_mono_ns }
    }

    /// It is false for positions on different clocks, which have no order.
    fn is_at_or_after(self, other: Self) -> bool {
        self.clock == other.clock && self.end_mono_ns >= other.end_mono_ns
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent(url, _) => f.write_str(&url.origin().ascii_serialization()),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}
