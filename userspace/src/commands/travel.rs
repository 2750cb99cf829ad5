//! Finds the interval that `top` has been asked to go to.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_diagnose::{EpisodeFinder, Onset};
use cgmeter_model::Period;
use cgmeter_store::Archive;

use super::past;
use crate::cli::parse_time;
use crate::view::times;
use crate::view::top::{Arrival, Travel};

/// How many intervals come with the one that is shown, for the sparklines.
const LEAD_IN: usize = 24;

/// A search starts this many intervals early, to know which incidents are already going on.
const RUN_UP: u64 = 6;

const LEAP_NS: u64 = 300_000_000_000;

/// The least time over which to judge an incident.
const WINDOW: Duration = Duration::from_secs(1);

/// `shown` is the interval on the screen.
pub async fn travel(archive: &Archive, shown: Period, to: Travel) -> Result<Arrival> {
    let shown = if shown.ns() == 0 { archive.extent.last } else { shown };
    let (unix_ns, workload) = match to {
        Travel::Back => (shown.start_unix_ns.saturating_sub(1), None),
        Travel::Forward => (first_after(archive, shown.end_unix_ns).await?, None),
        Travel::LeapBack => (shown.middle_unix_ns().saturating_sub(LEAP_NS), None),
        Travel::LeapForward => {
            let unix_ns =
                (shown.middle_unix_ns() + LEAP_NS).min(archive.extent.last.middle_unix_ns());
            (first_after(archive, unix_ns).await?, None)
        }
        Travel::Typed(text) => return to_time(archive, &parse_time(&text)?).await,
        Travel::NextIncident => next_incident(archive, shown)
            .await?
            .context("There is no later incident.")
            .map(target)?,
        Travel::LastIncident => last_incident(archive, shown)
            .await?
            .context("There is no earlier incident.")
            .map(target)?,
    };
    Ok(Arrival { workload, ..arrive(archive, unix_ns).await? })
}

pub async fn to_time(archive: &Archive, time: &crate::cli::TimeArg) -> Result<Arrival> {
    arrive(archive, past::resolve(archive, time, past::now_unix_ns())?).await
}

fn target(onset: Onset) -> (u64, Option<cgmeter_model::Key>) {
    (onset.period.end_unix_ns - 1, Some(onset.workload))
}

/// The interval with that time, or else the last before it, or else the first of all.
async fn arrive(archive: &Archive, unix_ns: u64) -> Result<Arrival> {
    let first_unix_ns = archive.extent.period.start_unix_ns;
    let end_unix_ns = unix_ns.clamp(first_unix_ns, archive.extent.period.end_unix_ns) + 1;
    let (mut intervals, mut length_ns) =
        (VecDeque::new(), LEAD_IN as u64 * archive.extent.last.ns().max(1));
    loop {
        let period = Period::before(end_unix_ns, length_ns);
        let keep = |interval| {
            intervals.push_back(interval);
            intervals.drain(..intervals.len().saturating_sub(LEAD_IN));
            Ok(ControlFlow::Continue(()))
        };
        archive.read(period, keep).await?;
        if !intervals.is_empty() || period.start_unix_ns <= first_unix_ns {
            break;
        }
        length_ns = length_ns.saturating_mul(2);
    }
    let is_there =
        intervals.back().context("Nothing before that can be read.")?.period().contains(unix_ns);
    let remark = (!is_there).then(|| format!("There is no data at {}.", times::moment(unix_ns)));
    Ok(Arrival { intervals: intervals.into(), remark, workload: None })
}

/// A time in the first interval that ends after `start_unix_ns`.
async fn first_after(archive: &Archive, start_unix_ns: u64) -> Result<u64> {
    let read = archive
        .read(Period { start_unix_ns, ..Period::ALL }, |_| Ok(ControlFlow::Break(())))
        .await?;
    Ok(read.read.context("This is the last interval.")?.middle_unix_ns().max(start_unix_ns + 1))
}

async fn next_incident(archive: &Archive, shown: Period) -> Result<Option<Onset>> {
    let start_unix_ns = shown.start_unix_ns.saturating_sub(run_up_ns(shown));
    let is_later = |onset: &Onset| onset.period.start_unix_ns >= shown.end_unix_ns;
    find(archive, Period { start_unix_ns, ..Period::ALL }, is_later, true).await
}

/// It searches ever longer periods, each before the last.
async fn last_incident(archive: &Archive, shown: Period) -> Result<Option<Onset>> {
    let mut period = Period::before(shown.start_unix_ns, 10 * run_up_ns(shown));
    while period.end_unix_ns > archive.extent.period.start_unix_ns {
        let searched = Period::before(period.end_unix_ns, period.ns() + run_up_ns(shown));
        let is_within = |it: &Onset| {
            period.contains(it.period.end_unix_ns) && it.period.end_unix_ns <= shown.start_unix_ns
        };
        if let Some(onset) =
            find(archive, searched.union(Period::after(period.end_unix_ns, 1)), is_within, false)
                .await?
        {
            return Ok(Some(onset));
        }
        period = Period::before(period.start_unix_ns, 2 * period.ns());
    }
    Ok(None)
}

/// The first onset that is wanted, or else the last.
async fn find(
    archive: &Archive,
    period: Period,
    is_wanted: impl Fn(&Onset) -> bool,
    wants_first: bool,
) -> Result<Option<Onset>> {
    let (mut finder, mut found) = (EpisodeFinder::new(None, WINDOW), None);
    let judge = |interval| {
        finder.add_interval(interval);
        found = finder.onset.take().filter(&is_wanted).or(found.take());
        Ok(if wants_first && found.is_some() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    };
    archive.read(period, judge).await?;
    finder.end_window();
    let last = finder.onset.filter(is_wanted);
    Ok(if wants_first { found.or(last) } else { last.or(found) })
}

fn run_up_ns(shown: Period) -> u64 {
    RUN_UP * shown.ns().max(WINDOW.as_nanos() as u64)
}
