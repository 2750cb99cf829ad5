//! `cgmeter report`: one HTML page about a period.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_diagnose::{EpisodeFinder, Timelines};
use cgmeter_model::IntervalTotal;
use log::info;

use super::past::{self, Past};
use super::why::FORGOTTEN;
use crate::cli::ExtractArgs;
use crate::view::report::HtmlReport;
use crate::view::why::Reports;
use crate::view::{continuity, times};

/// The length of the stretches that are judged, as in `why`. A short period gets shorter ones.
const WINDOW: Duration = Duration::from_secs(10);
const LEAST_WINDOWS: u32 = 20;

const CULPRITS: usize = 5;

pub async fn report(args: &ExtractArgs) -> Result<ExitCode> {
    let past = Past::open(past::location(&args.source, "`report`")?).await?;
    let (period, output) = (past.period(&args.period, args.duration)?, &args.output);
    past.check_output(output)?;
    let shown = period.intersection(past.archive.extent.period);
    let window =
        (Duration::from_nanos(shown.ns()) / LEAST_WINDOWS).clamp(Duration::from_secs(1), WINDOW);
    let (mut finder, mut timelines, mut total) =
        (EpisodeFinder::new(None, window), Timelines::new(shown), IntervalTotal::default());
    let read = past.read(period, |interval| {
        timelines.add_interval(&interval);
        total.add(interval.clone());
        finder.add_interval(interval);
    });
    let read = read.await?;
    finder.end_window();
    let mut coverage = finder.coverage()?;
    coverage.notes.splice(0..0, continuity::notes(&read));
    coverage.notes.extend(finder.has_forgotten.then(|| FORGOTTEN.to_owned()));
    let (reports, total) =
        (Reports::new(finder.into_diagnoses()?, CULPRITS), total.finish().unwrap_or_default());
    let html =
        HtmlReport { reports: &reports, coverage: &coverage, timelines: &timelines, total: &total }
            .render()?;
    std::fs::write(output, html)
        .with_context(|| format!("cannot write to {}", output.display()))?;
    past::warn_of_gaps(&read);
    info!("wrote {}, about {}", output.display(), times::period(shown));
    Ok(ExitCode::SUCCESS)
}
