//! `cgmeter report`: one HTML page about a period.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use cgmeter_diagnose::{Search, Timelines};
use cgmeter_model::IntervalTotal;
use log::info;

use super::past::{self, Past};
use super::{ignore_closed_pipe, private_file, usual};
use crate::cli::{ExtractArgs, WINDOW};
use crate::view::report::{HtmlReport, MOST_CHARTED};
use crate::view::why::Reports;
use crate::view::{continuity, folded, times};

/// The most culprits that the page lists for a workload.
const MAX_CULPRITS: usize = 5;

pub async fn report(args: &ExtractArgs) -> Result<ExitCode> {
    let past = Past::open(past::location(&args.source, "`report`")?).await?;
    let period = past.period(&args.period, args.duration)?;
    let output = &args.output;
    past.check_output(output)?;
    let shown = past.archive.extent.axis(period);
    let usual = usual::before(&past.archive, period.start_unix_ns).await?;
    let mut search = Search::new(None, WINDOW, usual);
    let mut timelines = Timelines::new(shown.clone());
    let mut total = IntervalTotal::default();
    let read = past.read(period, |interval| {
        timelines.add_interval(&interval);
        total.add(interval.clone());
        search.add_interval(interval);
        timelines.make_room(|| search.followed());
    });
    let read = read.await?;
    search.end_window();
    let mut caveats = [continuity::notes(&read), folded::search_notes(&search)].concat();
    let unlisted_count = search.forgotten_count;
    let answer = search.conclude()?;

    // What was dropped to save memory is read again, if it has turned out to matter.
    let charted = answer.diagnoses.iter().take(MOST_CHARTED);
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
        caveats.push(folded::delays_note(folded_count));
    }
    let page = HtmlReport {
        reports: &Reports::new(answer, caveats, MAX_CULPRITS),
        unlisted_count,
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
