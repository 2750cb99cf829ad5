//! `cgmeter report`: one HTML page about a period.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_diagnose::{EpisodeFinder, Timelines};
use cgmeter_model::IntervalTotal;
use log::info;

use super::past::{self, Past};
use super::why::TOO_MANY_EPISODES;
use crate::cli::ExtractArgs;
use crate::view::report::HtmlReport;
use crate::view::why::Reports;
use crate::view::{continuity, times};

/// The length of the windows that are judged, as in `why`.
const LONGEST_WINDOW: Duration = Duration::from_secs(10);

/// A short period gets shorter windows, so that it has this many, down to [`SHORTEST_WINDOW`].
const WANTED_WINDOWS: u32 = 20;
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);

/// The most culprits that the page lists for a workload.
const MAX_CULPRITS: usize = 5;

pub async fn report(args: &ExtractArgs) -> Result<ExitCode> {
    let past = Past::open(past::location(&args.source, "`report`")?).await?;
    let period = past.period(&args.period, args.duration)?;
    let output = &args.output;
    past.check_output(output)?;
    let shown = past.archive.extent.axis(period);
    let window =
        (Duration::from_nanos(shown.ns()) / WANTED_WINDOWS).clamp(SHORTEST_WINDOW, LONGEST_WINDOW);

    let mut finder = EpisodeFinder::new(None, window);
    let mut timelines = Timelines::new(shown.clone());
    let mut total = IntervalTotal::default();
    let read = past.read(period, |interval| {
        timelines.add_interval(&interval);
        total.add(interval.clone());
        finder.add_interval(interval);
    });
    let read = read.await?;
    finder.end_window();
    let mut coverage = finder.coverage()?;
    coverage.notes.splice(0..0, continuity::notes(&read));
    if finder.has_forgotten {
        coverage.notes.push(TOO_MANY_EPISODES.to_owned());
    }

    let reports = Reports::new(finder.into_diagnoses()?, MAX_CULPRITS);
    let total = total.finish().unwrap_or_default();
    let html =
        HtmlReport { reports: &reports, coverage: &coverage, timelines: &timelines, total: &total }
            .render()?;
    std::fs::write(output, html)
        .with_context(|| format!("cannot write to {}", output.display()))?;
    past::warn_of_gaps(&read);
    past.warn_if_withheld();
    info!("wrote {}, about {}", output.display(), times::axis(&shown));
    Ok(ExitCode::SUCCESS)
}
