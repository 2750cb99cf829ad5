//! `cgmeter diff`: compares the time before a change with the time after it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_diagnose::{Answer, Comparison, Search, Side};
use cgmeter_model::{Period, Pinned};
use cgmeter_store::Continuity;

use super::past::{self, DEFAULT_LENGTH, Past};
use super::usual;
use crate::cli::{DiffArgs, ReportFormat, WINDOW};
use crate::view::diff::DiffReport;
use crate::view::times;
use crate::view::why::Reports;

pub async fn diff(args: &DiffArgs) -> Result<ExitCode> {
    let location = past::location(&args.source, "`diff`")?;
    let against = args.against.as_ref().map(|against| past::with_token(against, &args.source));
    let earlier = Past::open(against.transpose()?.unwrap_or(location.clone())).await?;
    let later = Past::open(location).await?;
    let change_unix_ns = args.at.as_ref().map(|at| later.time(at)).transpose()?;
    let [period_before, period_after] = match change_unix_ns {
        Some(unix_ns) => {
            let length_ns = args.duration.unwrap_or(DEFAULT_LENGTH).as_nanos() as u64;
            [Period::before(unix_ns, length_ns), Period::after(unix_ns, length_ns)]
        }
        None => [last_period(&earlier, args.duration), last_period(&later, args.duration)],
    };
    let read_both = async |pinned: Pinned| {
        let before =
            read_side(&earlier, period_before, change_unix_ns, args, pinned.clone()).await?;
        let after = read_side(&later, period_after, change_unix_ns, args, pinned).await?;
        anyhow::Ok([before, after])
    };
    let mut sides = read_both(Pinned::default()).await?;
    if let Some(leaders) = Side::leaders_to_sum_again(sides.each_ref().map(|(side, _)| side)) {
        drop(sides);
        sides = read_both(leaders).await?;
    }
    let [(before, read_before), (after, read_after)] = sides;
    let sources =
        [(earlier.location.to_string(), read_before), (later.location.to_string(), read_after)];
    let comparison = Comparison::of([&before, &after]);
    let mut comparison = comparison.map_err(|err| later.allow_for_withheld(err.into()))?;
    drop((before, after));
    let mut verdicts = judge(&later, period_after).await?;
    comparison.keep_to(&mut verdicts, args.workload.is_some());
    let report = DiffReport::new(comparison, Reports::new(verdicts, Vec::new(), 0), sources);
    let text = match args.format {
        ReportFormat::Table => report.to_string(),
        ReportFormat::Json => format!("{}\n", report.to_json()),
    };
    super::print_all(&text, args.format)?;
    Ok(ExitCode::SUCCESS)
}

/// What `why --since` says of the period.
async fn judge(past: &Past, period: Period) -> Result<Answer> {
    let usual = usual::before(&past.archive, period.start_unix_ns).await?;
    let mut search = Search::new(None, WINDOW, usual);
    past.read(period, |interval| search.add_interval(interval)).await?;
    search.end_window();
    Ok(search.conclude()?)
}

/// The last `length` of the archive, or all of it if no length is given.
fn last_period(past: &Past, length: Option<Duration>) -> Period {
    let extent = &past.archive.extent;
    match length {
        Some(length) => Period::before(extent.last.end_unix_ns, length.as_nanos() as u64),
        None => extent.period,
    }
}

/// Reads one side of the comparison. The `Continuity` covers only the intervals that were used.
async fn read_side(
    past: &Past,
    period: Period,
    change_unix_ns: Option<u64>,
    args: &DiffArgs,
    pinned: Pinned,
) -> Result<(Side, Continuity)> {
    let axis = past.archive.extent.axis(period);
    let mut side = Side::keeping(pinned, axis, args.workload.as_deref());
    let mut used: Option<Period> = None;
    let mut covered_ns = 0;
    let read = past.read(period, |interval| {
        let own = interval.period();
        // The interval in which the change came belongs to neither side.
        let holds_change = change_unix_ns.is_some_and(|unix_ns| own.contains(unix_ns));
        if period.contains(own.middle_unix_ns()) && !holds_change {
            side.add_interval(&interval);
            covered_ns += own.ns();
            used = Some(used.map_or(own, |used| used.union(own)));
        }
    });
    let read = read.await?;
    ensure!(
        side.is_long_enough(),
        "{} has fewer than {} intervals from {}, which cannot show the usual variation; give each \
         side a longer period",
        past.location,
        Side::LEAST_INTERVALS,
        times::period(period)
    );
    Ok((side, Continuity { read: used, covered_ns, ..read }))
}
