//! What the commands that read the past have in common: from flags to a source and a period in it.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, bail, ensure};
use cgmeter_model::{Interval, Period};
use cgmeter_store::{Archive, Continuity, Location};
use log::warn;

use super::BadSettings;
use super::progress::ProgressBar;
use crate::cli::{FromArgs, PeriodArgs, TimeArg};
use crate::view::{continuity, times};

/// Where the package's unit and the chart record.
const DEFAULT_FOLDER: &str = "/var/lib/cgmeter";

/// How much to take around a time, unless the command or the user says otherwise.
pub const DEFAULT_LENGTH: Duration = Duration::from_secs(600);

const DAY_NS: u64 = 24 * 3600 * 1_000_000_000;

pub struct Past {
    pub location: Location,
    pub archive: Archive,
    /// What `10m` counts back from. For an agent it goes by that agent's clock.
    now_unix_ns: u64,
}

/// `needed_by` is the flag or the command that asks about the past.
pub fn location(args: &FromArgs, needed_by: &str) -> Result<Location> {
    let default = Path::new(DEFAULT_FOLDER)
        .symlink_metadata()
        .is_ok()
        .then(|| Location::Path(DEFAULT_FOLDER.into()));
    let advice = || {
        anyhow!(
            "{needed_by} needs --from: an agent's address, a recording's folder or a saved file"
        )
    };
    Ok(args.from.clone().or(default).ok_or_else(|| BadSettings(advice()))?)
}

/// The first flag that is given.
pub fn flag_of(PeriodArgs { since, until, .. }: &PeriodArgs) -> &'static str {
    since.as_ref().map(|_| "--since").or(until.as_ref().map(|_| "--until")).unwrap_or("--at")
}

pub fn warn_of_gaps(read: &Continuity) {
    continuity::notes(read).iter().for_each(|note| warn!("{note}"));
}

/// A time of day in a saved file is the one nearest to what it holds, however old that is.
pub fn resolve(archive: &Archive, time: &TimeArg, now_unix_ns: u64) -> Result<u64> {
    let period = archive.extent.period;
    let nearest = period.end_unix_ns.saturating_add(DAY_NS.saturating_sub(period.ns()) / 2);
    time.resolve(now_unix_ns, if archive.is_saved_file() { nearest } else { now_unix_ns })
}

pub fn now_unix_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

impl Past {
    pub async fn open(location: Location) -> Result<Self> {
        let archive = Archive::open(&location).await?;
        let now_unix_ns = match location {
            Location::Agent(_) => archive.extent.last.end_unix_ns,
            Location::Path(_) => now_unix_ns(),
        };
        Ok(Self { location, archive, now_unix_ns })
    }

    pub fn time(&self, time: &TimeArg) -> Result<u64> {
        // The interval in progress has the agent's present.
        let is_ago = matches!(time, TimeArg::Ago(_));
        let now_unix_ns = self.now_unix_ns + if is_ago { 0 } else { self.archive.extent.last.ns() };
        Ok(resolve(&self.archive, time, now_unix_ns).map_err(BadSettings)?)
    }

    /// `length` stands in for an end that is not given. With neither end, it is the last of that length.
    pub fn period(&self, args: &PeriodArgs, length: Option<Duration>) -> Result<Period> {
        let length_ns = length.map(|length| length.as_nanos() as u64);
        if let Some(at) = &args.at {
            return Ok(Period::around(
                self.time(at)?,
                length_ns.unwrap_or(DEFAULT_LENGTH.as_nanos() as u64),
            ));
        }
        let since = args.since.as_ref().map(|since| self.time(since)).transpose()?;
        let until = match (&args.until, since) {
            // It is the next such time of day.
            (Some(until @ TimeArg::OfDay(..)), Some(since)) => {
                Some(until.resolve(0, since + DAY_NS - 1).map_err(BadSettings)?)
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
                let (since, until) = (times::moment(since), times::moment(until));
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

    pub async fn read_while(
        &self,
        period: Period,
        shows_progress: bool,
        mut take: impl FnMut(Interval) -> Result<ControlFlow<()>>,
    ) -> Result<Continuity> {
        let expected = period.intersection(self.archive.extent.period);
        let mut bar =
            ProgressBar::new(format!("reading {}", crate::view::figures::duration(expected.ns())));
        let read = self.archive.read(period, |interval| {
            if shows_progress {
                bar.show(
                    Period::new(expected.start_unix_ns, interval.end_unix_ns()).ns(),
                    expected.ns(),
                );
            }
            take(interval)
        });
        let read = read.await?;
        ensure!(read.read.is_some(), self.no_data(&read));
        Ok(read)
    }

    fn no_data(&self, read @ Continuity { asked, .. }: &Continuity) -> String {
        let when = match (
            asked.start_unix_ns,
            asked.end_unix_ns == Period::ALL.end_unix_ns || asked.ns() == 0,
        ) {
            (0, true) => "that can be read".to_owned(),
            (0, false) => format!("before {}", times::moment(asked.end_unix_ns)),
            (start, true) => format!("after {}", times::moment(start)),
            (_, false) => format!("from {}", times::period(*asked)),
        };
        let faults = continuity::notes(&Continuity { gaps: Vec::new(), ..read.clone() });
        let faults = String::from_iter(faults.iter().map(|note| format!("\n{note}")));
        let (location, extent) = (&self.location, times::period(self.archive.extent.period));
        format!("{location} has no data {when}; its first and last are from {extent}{faults}")
    }

    /// Fails if writing `output` would destroy what is being read.
    pub fn check_output(&self, output: &Path) -> Result<()> {
        if let (Location::Path(source), Ok(output)) = (&self.location, output.canonicalize())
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
