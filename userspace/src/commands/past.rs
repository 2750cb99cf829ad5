//! What the commands that read the past share: it turns their flags into an archive and a period,
//! and reads that period.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, bail, ensure};
use cgmeter_diagnose::NoDiagnosis;
use cgmeter_model::{HOW_TO_GET_WITHHELD, Interval, Period};
use cgmeter_store::{Archive, Continuity, Location};
use log::warn;

use super::BadSettings;
use super::progress::ProgressBar;
use super::stored_filter::StoredFilter;
use crate::cli::{FromArgs, PeriodArgs, TimeArg};
use crate::token_file;
use crate::view::{continuity, figures, times};

/// The folder in which the package's systemd unit and the Helm chart keep their recording.
const DEFAULT_FOLDER: &str = "/var/lib/cgmeter";

/// The length of the period around a time, unless the command or the user gives another.
pub const DEFAULT_LENGTH: Duration = Duration::from_secs(600);

const DAY_NS: u64 = 24 * 3600 * 1_000_000_000;

/// An open archive, with the clock by which times on the command line are read.
pub struct Past {
    pub location: Location,
    pub archive: Archive,
    /// The time from which `10m` counts back. For an agent, it is taken from that agent's clock.
    now_unix_ns: u64,
    /// Whether an agent has withheld the processes of any interval that was read.
    met_withheld: Cell<bool>,
    /// It is applied to every interval that is read.
    pub filter: RefCell<StoredFilter>,
}

/// The location that `--from` names, or else the default folder if it exists. `needed_by` is the
/// flag or the command that asks about the past, for the error message.
pub fn location(args: &FromArgs, needed_by: &str) -> Result<Location> {
    if let Some(location) = &args.from {
        return with_token(location, args);
    }
    if let Some(location) = local_recording() {
        return Ok(location);
    }
    bail!(BadSettings(anyhow!(
        "{needed_by} needs --from: an agent's address, a recording's folder or a saved file"
    )))
}

/// The default folder, if it exists.
pub fn local_recording() -> Option<Location> {
    let folder = Path::new(DEFAULT_FOLDER);
    folder.symlink_metadata().is_ok().then(|| Location::Path(folder.into()))
}

/// Adds the token that `args` name, or that this host has, if `location` is an agent.
pub fn with_token(location: &Location, args: &FromArgs) -> Result<Location> {
    let Location::Agent(url, _) = location else { return Ok(location.clone()) };
    let credential = token_file::of_reader(args.token_file.as_deref()).map_err(BadSettings)?;
    Ok(Location::Agent(url.clone(), credential))
}

/// The name of the first flag of the period that is given, for an error message.
pub fn flag_of(period: &PeriodArgs) -> &'static str {
    if period.since.is_some() {
        "--since"
    } else if period.until.is_some() {
        "--until"
    } else {
        "--at"
    }
}

pub fn warn_of_gaps(read: &Continuity) {
    for note in continuity::notes(read) {
        warn!("{note}");
    }
}

/// Turns `time` into Unix nanoseconds. A time of day means its last occurrence. For a saved file it
/// means the occurrence nearest to the file's contents, however old they are.
pub fn resolve(archive: &Archive, time: &TimeArg, now_unix_ns: u64) -> Result<u64> {
    let latest_unix_ns = if archive.is_saved_file() {
        // This is the end of a day that has the file's period in its middle.
        let period = archive.extent.latest_section();
        period.end_unix_ns.saturating_add(DAY_NS.saturating_sub(period.ns()) / 2)
    } else {
        now_unix_ns
    };
    time.resolve(now_unix_ns, latest_unix_ns)
}

pub fn now_unix_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

impl Past {
    pub async fn open(location: Location) -> Result<Self> {
        let archive = Archive::open(&location).await?;
        let now_unix_ns = match location {
            Location::Agent(..) => archive.extent.last.end_unix_ns,
            Location::Path(_) => now_unix_ns(),
        };
        Ok(Self {
            location,
            archive,
            now_unix_ns,
            met_withheld: false.into(),
            filter: RefCell::default(),
        })
    }

    pub fn with_filter(self, filter: StoredFilter) -> Self {
        Self { filter: filter.into(), ..self }
    }

    pub fn time(&self, time: &TimeArg) -> Result<u64> {
        // An agent's present lies in the interval in progress, so a time of day may be up to one
        // interval after `now_unix_ns`.
        let now_unix_ns = match time {
            TimeArg::Ago(_) => self.now_unix_ns,
            _ => self.now_unix_ns + self.archive.extent.last.ns(),
        };
        Ok(resolve(&self.archive, time, now_unix_ns).map_err(BadSettings)?)
    }

    /// The period that the flags ask for. If they give only one end, `length` sets the other. If
    /// they give neither, the period is the archive's last `length`.
    pub fn period(&self, args: &PeriodArgs, length: Option<Duration>) -> Result<Period> {
        let length_ns = length.map(|length| length.as_nanos() as u64);
        if let Some(at) = &args.at {
            let length_ns = length_ns.unwrap_or(DEFAULT_LENGTH.as_nanos() as u64);
            return Ok(Period::around(self.time(at)?, length_ns));
        }
        let since = args.since.as_ref().map(|since| self.time(since)).transpose()?;
        let until = match (&args.until, since) {
            (Some(TimeArg::OfDay(until)), Some(since)) => {
                Some(until.first_from(since).map_err(BadSettings)?)
            }
            (until, _) => until.as_ref().map(|until| self.time(until)).transpose()?,
        };
        let last_unix_ns = self.archive.extent.last.end_unix_ns;
        // A saved file is not expected to reach the present.
        let end_unix_ns = if self.archive.is_saved_file() {
            Period::ALL.end_unix_ns
        } else {
            self.now_unix_ns.max(last_unix_ns)
        };
        Ok(match (since, until, length_ns) {
            (Some(since), Some(until), _) if until <= since => {
                let since = times::moment(since);
                let until = times::moment(until);
                bail!(BadSettings(anyhow!("--until ({until}) is not after --since ({since})")))
            }
            (Some(since), Some(until), _) => Period::new(since, until),
            (Some(since), None, Some(length_ns)) => Period::after(since, length_ns),
            (Some(since), None, None) => Period::new(since, end_unix_ns),
            (None, until, Some(length_ns)) => {
                Period::before(until.unwrap_or(last_unix_ns), length_ns)
            }
            (None, until, None) => Period::new(0, until.unwrap_or(Period::ALL.end_unix_ns)),
        })
    }

    /// Hands `take` each interval that overlaps `period`. It fails if there is none.
    pub async fn read(&self, period: Period, mut take: impl FnMut(Interval)) -> Result<Continuity> {
        let take = |interval| {
            take(interval);
            Ok(ControlFlow::Continue(()))
        };
        self.read_while(period, true, take).await
    }

    /// Like [`Self::read`], but `take` may fail or end the read early.
    pub async fn read_while(
        &self,
        period: Period,
        shows_progress: bool,
        mut take: impl FnMut(Interval) -> Result<ControlFlow<()>>,
    ) -> Result<Continuity> {
        let take = |interval| {
            let interval = self.filter.borrow_mut().apply(interval);
            take(interval)
        };
        self.read_as_stored(period, shows_progress, take).await
    }

    /// Like [`Self::read_while`], but the intervals are neither attributed nor filtered.
    pub async fn read_as_stored(
        &self,
        period: Period,
        shows_progress: bool,
        mut take: impl FnMut(Interval) -> Result<ControlFlow<()>>,
    ) -> Result<Continuity> {
        let expected = self.archive.extent.axis(period);
        let mut bar = ProgressBar::new(format!("reading {}", figures::duration(expected.ns())));
        let read = self.archive.read(period, |interval| {
            if interval.health.is_withheld {
                self.met_withheld.set(true);
            }
            if shows_progress {
                bar.show(expected.offset_ns(interval.end_unix_ns()), expected.ns());
            }
            take(interval)
        });
        let read = read.await?;
        ensure!(read.read.is_some(), self.no_data_message(&read));
        Ok(read)
    }

    /// For a command whose output has no place for the intervals' notes.
    pub fn warn_if_withheld(&self) {
        if self.met_withheld.get() {
            warn!("processes and kernel stacks were withheld; to get them, {HOW_TO_GET_WITHHELD}");
        }
    }

    /// Keeps an error from saying that there is no such process, if the processes were withheld.
    pub fn allow_for_withheld(&self, err: anyhow::Error) -> anyhow::Error {
        let is_not_found = matches!(err.downcast_ref(), Some(NoDiagnosis::NotFound { .. }));
        if !(is_not_found && self.met_withheld.get()) {
            return err;
        }
        anyhow!("{err}. Processes were withheld; to look among them, {HOW_TO_GET_WITHHELD}")
    }

    fn no_data_message(&self, read: &Continuity) -> String {
        let asked = read.asked;
        let has_start = asked.start_unix_ns != 0;
        let has_end = asked.end_unix_ns != Period::ALL.end_unix_ns && asked.ns() != 0;
        let when = match (has_start, has_end) {
            (false, false) => "that can be read".to_owned(),
            (false, true) => format!("before {}", times::moment(asked.end_unix_ns)),
            (true, false) => format!("after {}", times::moment(asked.start_unix_ns)),
            (true, true) => format!("from {}", times::period(asked)),
        };
        // The message itself reports the gap, so only the other notes are added.
        let notes = continuity::notes(&Continuity { gaps: Vec::new(), ..read.clone() });
        let notes = if notes.is_empty() { String::new() } else { format!(". {}", notes.join(" ")) };
        let location = &self.location;
        let extent = times::period(self.archive.extent.period);
        format!("{location} has no data {when}; its first and last are from {extent}{notes}")
    }

    /// Fails if writing `output` would destroy what is being read.
    pub fn check_output(&self, output: &Path) -> Result<()> {
        if let Location::Path(source) = &self.location
            && let Ok(output) = output.canonicalize()
            && output.starts_with(source.canonicalize()?)
        {
            bail!(BadSettings(anyhow!(
                "--output: {} is a part of what --from reads",
                output.display()
            )));
        }
        Ok(())
    }
}
