//! `cgmeter diff`: compares the time before a change with the time after it.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use cgmeter_diagnose::{Comparison, Side};
use cgmeter_model::Period;
use cgmeter_store::Continuity;

use super::past::{self, DEFAULT_LENGTH, Past};
use crate::cli::{DiffArgs, ReportFormat};
use crate::view::diff::DiffReport;
use crate::view::times;

pub async fn diff(args: &DiffArgs) -> Result<ExitCode> {
    let location = past::location(&args.source, "`diff`")?;
    let earlier = Past::open(args.against.clone().unwrap_or(location.clone())).await?;
    let later = Past::open(location).await?;
    let change_unix_ns = args.at.as_ref().map(|at| later.time(at)).transpose()?;
    let [before, after] = match change_unix_ns {
        Some(unix_ns) => {
            let length_ns = args.duration.unwrap_or(DEFAULT_LENGTH).as_nanos() as u64;
            [Period::before(unix_ns, length_ns), Period::after(unix_ns, length_ns)]
        }
        None => [&earlier, &later].map(|Past { archive, .. }| match args.duration {
            Some(length) => {
                Period::before(archive.extent.last.end_unix_ns, length.as_nanos() as u64)
            }
            None => archive.extent.period,
        }),
    };
    let (before, read_before) = gather(&earlier, before, change_unix_ns, args).await?;
    let (after, read_after) = gather(&later, after, change_unix_ns, args).await?;
    let sides =
        [(earlier.location.to_string(), read_before), (later.location.to_string(), read_after)];
    let report = DiffReport::new(Comparison::of([&before, &after])?, sides);
    super::print_all(match args.format {
        ReportFormat::Table => report.to_string(),
        ReportFormat::Json => format!("{}\n", report.to_json()),
    })?;
    Ok(ExitCode::SUCCESS)
}

async fn gather(
    past: &Past,
    period: Period,
    change_unix_ns: Option<u64>,
    args: &DiffArgs,
) -> Result<(Side, Continuity)> {
    let mut side =
        Side::new(period.intersection(past.archive.extent.period), args.workload.as_deref());
    let (mut used, mut covered_ns) = (None::<Period>, 0);
    let read = past.read(period, |interval| {
        // The interval in which the change came belongs to neither side.
        let own = interval.period();
        if period.contains(own.middle_unix_ns())
            && !change_unix_ns.is_some_and(|it| own.contains(it))
        {
            side.add_interval(&interval);
            covered_ns += own.ns();
            used = Some(used.map_or(own, |used| used.union(own)));
        }
    });
    let read = read.await?;
    ensure!(
        side.is_long_enough(),
        "{} has fewer than {} intervals from {}, which cannot show the usual variation",
        past.location,
        Side::LEAST_INTERVALS,
        times::period(period)
    );
    Ok((side, Continuity { read: used, covered_ns, ..read }))
}
