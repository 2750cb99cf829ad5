//! Finds the interval that `top` has been asked to go to.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_diagnose::{Onset, Search};
use cgmeter_model::{Interval, Period};
use cgmeter_store::{Archive, Continuity};

use super::stored_filter::StoredFilter;
use super::{past, usual};
use crate::cli::{TimeArg, parse_time};
use crate::view::times;
use crate::view::top::{Arrival, Travel};

/// How many intervals are read up to the one that is shown, to fill the sparklines.
const SPARKLINE_INTERVALS: usize = 24;

/// On a very large host fewer are kept, so that they take no more memory than this.
const MOST_SPARKLINE_BYTES: usize = 32 << 20;

/// A search starts this many intervals early, to know which incidents are already going on.
const WARM_UP_INTERVALS: u64 = 6;

/// A backward search first reads this many times its warm-up, so that the warm-up adds little work.
const FIRST_SEARCH_WARM_UPS: u64 = 10;

/// How far `LeapBack` and `LeapForward` move: five minutes.
const LEAP_NS: u64 = 300_000_000_000;

/// The least time over which to judge an incident.
const WINDOW: Duration = Duration::from_secs(1);

/// An archive, without the workloads that `--include` and `--exclude` leave out.
pub struct FilteredArchive {
    pub whole: Archive,
    pub filter: Rc<RefCell<StoredFilter>>,
}

impl FilteredArchive {
    async fn read(
        &self,
        period: Period,
        mut take: impl FnMut(Interval) -> Result<ControlFlow<()>>,
    ) -> Result<Continuity> {
        self.whole.read(period, |interval| take(self.filter.borrow_mut().apply(interval))).await
    }
}

/// Which onset a search returns, if it finds several.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pick {
    First,
    Last,
}

/// Moves from `shown`, the period of the interval on the screen, to the one that `to` asks for.
pub async fn seek(archive: &FilteredArchive, shown: Period, to: Travel) -> Result<Arrival> {
    let shown = if shown.ns() == 0 { archive.whole.extent.last } else { shown };
    match to {
        Travel::Back => read_at(archive, shown.start_unix_ns.saturating_sub(1)).await,
        Travel::Forward => read_at(archive, first_after(archive, shown.end_unix_ns).await?).await,
        Travel::LeapBack => read_at(archive, shown.middle_unix_ns().saturating_sub(LEAP_NS)).await,
        Travel::LeapForward => {
            let unix_ns =
                (shown.middle_unix_ns() + LEAP_NS).min(archive.whole.extent.last.middle_unix_ns());
            read_at(archive, first_after(archive, unix_ns).await?).await
        }
        Travel::Typed(text) => to_time(archive, &parse_time(&text)?).await,
        Travel::NextIncident => {
            let onset = next_incident(archive, shown).await?;
            to_onset(archive, onset.context("There is no later incident.")?).await
        }
        Travel::LastIncident => {
            let onset = previous_incident(archive, shown).await?;
            to_onset(archive, onset.context("There is no earlier incident.")?).await
        }
    }
}

pub async fn to_time(archive: &FilteredArchive, time: &TimeArg) -> Result<Arrival> {
    read_at(archive, past::resolve(&archive.whole, time, past::now_unix_ns())?).await
}

/// Goes to the start of an incident, and puts the cursor on its workload.
async fn to_onset(archive: &FilteredArchive, onset: Onset) -> Result<Arrival> {
    let arrival = read_at(archive, onset.period.end_unix_ns - 1).await?;
    Ok(Arrival { workload: Some(onset.workload), ..arrival })
}

/// Reads the interval that contains `unix_ns`, with those before it for the sparklines. If there is
/// no such interval, it takes the last one before that time, or else the archive's first.
async fn read_at(archive: &FilteredArchive, unix_ns: u64) -> Result<Arrival> {
    let first_unix_ns = archive.whole.extent.period.start_unix_ns;
    let end_unix_ns = unix_ns.clamp(first_unix_ns, archive.whole.extent.period.end_unix_ns) + 1;
    let mut intervals = VecDeque::new();
    let mut length_ns = SPARKLINE_INTERVALS as u64 * archive.whole.extent.last.ns().max(1);
    loop {
        let period = Period::before(end_unix_ns, length_ns);
        let mut bytes = 0;
        let keep = |interval: Interval| {
            bytes += interval.footprint_bytes();
            while (intervals.len() >= SPARKLINE_INTERVALS || bytes > MOST_SPARKLINE_BYTES)
                && let Some(oldest) = intervals.pop_front()
            {
                bytes -= Interval::footprint_bytes(&oldest);
            }
            intervals.push_back(interval);
            Ok(ControlFlow::Continue(()))
        };
        archive.read(period, keep).await?;
        if !intervals.is_empty() || period.start_unix_ns <= first_unix_ns {
            break;
        }
        length_ns = length_ns.saturating_mul(2);
    }
    let shown = intervals.back().context("Nothing before that can be read.")?;
    let remark = if shown.period().contains(unix_ns) {
        None
    } else {
        Some(format!("There is no data at {}.", times::moment(unix_ns)))
    };
    Ok(Arrival { intervals: intervals.into(), remark, workload: None })
}

/// A time in the first interval that ends after `start_unix_ns`.
async fn first_after(archive: &FilteredArchive, start_unix_ns: u64) -> Result<u64> {
    let later = Period { start_unix_ns, ..Period::ALL };
    let continuity = archive.read(later, |_| Ok(ControlFlow::Break(()))).await?;
    let first = continuity.read.context("This is the last interval.")?;
    Ok(first.middle_unix_ns().max(start_unix_ns + 1))
}

async fn next_incident(archive: &FilteredArchive, shown: Period) -> Result<Option<Onset>> {
    let start_unix_ns = shown.start_unix_ns.saturating_sub(warm_up_ns(shown));
    let is_later = |onset: &Onset| onset.period.start_unix_ns >= shown.end_unix_ns;
    find_onset(archive, Period { start_unix_ns, ..Period::ALL }, is_later, Pick::First).await
}

/// Searches backwards from `shown`, in periods that double in length.
async fn previous_incident(archive: &FilteredArchive, shown: Period) -> Result<Option<Onset>> {
    let mut period = Period::before(shown.start_unix_ns, FIRST_SEARCH_WARM_UPS * warm_up_ns(shown));
    while period.end_unix_ns > archive.whole.extent.period.start_unix_ns {
        let with_warm_up = Period::before(period.end_unix_ns, period.ns() + warm_up_ns(shown));
        let searched = with_warm_up.union(Period::after(period.end_unix_ns, 1));
        let is_within = |onset: &Onset| {
            let end_unix_ns = onset.period.end_unix_ns;
            period.contains(end_unix_ns) && end_unix_ns <= shown.start_unix_ns
        };
        if let Some(onset) = find_onset(archive, searched, is_within, Pick::Last).await? {
            return Ok(Some(onset));
        }
        period = Period::before(period.start_unix_ns, 2 * period.ns());
    }
    Ok(None)
}

/// The first or the last onset in `period` that `is_wanted` accepts.
async fn find_onset(
    archive: &FilteredArchive,
    period: Period,
    is_wanted: impl Fn(&Onset) -> bool,
    pick: Pick,
) -> Result<Option<Onset>> {
    let usual = usual::before(&archive.whole, period.start_unix_ns).await?;
    let mut search = Search::new(None, WINDOW, usual);
    let mut found = None;
    let judge = |interval| {
        search.add_interval(interval);
        if let Some(onset) = search.onset.take()
            && is_wanted(&onset)
        {
            found = Some(onset);
        }
        let is_done = pick == Pick::First && found.is_some();
        Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    };
    archive.read(period, judge).await?;
    search.end_window();
    let in_last_window = search.onset.filter(is_wanted);
    Ok(match pick {
        Pick::First => found.or(in_last_window),
        Pick::Last => in_last_window.or(found),
    })
}

fn warm_up_ns(shown: Period) -> u64 {
    WARM_UP_INTERVALS * shown.ns().max(WINDOW.as_nanos() as u64)
}
