//! `cgmeter report`: one HTML page about a period.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_diagnose::{EpisodeFinder, Timelines};
use cgmeter_model::IntervalTotal;
use log::info;

use super::past::{self, Past};
use super::{ignore_closed_pipe, private_file};
use crate::cli::ExtractArgs;
use crate::view::report::{HtmlReport, MOST_CHARTED};
use crate::view::why::Reports;
use crate::view::{continuity, folded, times};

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
        timelines.make_room(|| finder.followed());
    });
    let read = read.await?;
    finder.end_window();
    let mut coverage = finder.coverage()?;
    coverage.notes.splice(0..0, continuity::notes(&read));
    coverage.notes.extend(folded::search_notes(&finder));
    let unlisted_count = finder.forgotten_count;
    let diagnoses = finder.into_diagnoses()?;

    // What was dropped to save memory is read again, if it has turned out to matter.
    let charted = diagnoses.iter().take(MOST_CHARTED);
    let charted = Vec::from_iter(charted.map(|diagnosis| &diagnosis.subject.workload.key));
    let needs_timelines = timelines.start_again_for(&charted);
    let leaders = total.leaders_to_sum_again();
    let needs_total = leaders.is_some();
    if let Some(leaders) = leaders {
        total = IntervalTotal::keeping(leaders);
    }
    if needs_timelines || needs_total {
        let read_again = past.read(period.intersection(read.read.unwrap_or(period)), |interval| {
            if needs_timelines {
                timelines.add_interval(&interval);
                timelines.make_room(std::iter::empty);
            }
            if needs_total {
                total.add(interval);
            }
        });
        read_again.await?;
    }

    let folded_count = total.folded_count();
    if folded_count != 0 {
        coverage.notes.push(folded::delays_note(folded_count));
    }
    let page = HtmlReport {
        reports: &Reports::new(diagnoses, MAX_CULPRITS),
        unlisted_count,
        coverage: &coverage,
        timelines: &timelines,
        total: &total.finish().unwrap_or_default(),
        folded_count,
    };
    let html = page.render()?;
    ignore_closed_pipe(private_file::create(output)?.write_all(html.as_bytes()))
        .with_context(|| private_file::cannot_write(output))?;
    past::warn_of_gaps(&read);
    past.warn_if_withheld();
    info!("wrote {}, about {}", output.display(), times::axis(&shown));
    Ok(ExitCode::SUCCESS)
}
