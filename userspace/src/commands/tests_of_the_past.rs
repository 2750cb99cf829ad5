//! The commands that read the past, on recordings with clock steps and with two hosts.

use std::fs;
use std::sync::Arc;

use cgmeter_model::{Interval, WallClock};
use cgmeter_store::{BlockEncoder, FileWriter, Location};
use cgmeter_testing::history::{self, SECOND, busy, period};
use cgmeter_testing::sample;
use tempfile::NamedTempFile;

use crate::cli::{DiffArgs, ExtractArgs, FromArgs, PeriodArgs, ReportFormat};

const YEAR_NS: u64 = 365 * 24 * 3600 * SECOND;

/// Two minutes in which `web` waits behind `etl`.
fn contention() -> Vec<Interval> {
    let web = sample::cgroup("/web");
    let etl = sample::cgroup("/etl");
    let rows = || vec![busy(&web, 0.5, Some((&etl, 0.4))), busy(&etl, 1.0, None)];
    (0..12).map(|at| history::interval(at, rows())).collect()
}

/// The clock is a year ahead for the middle 40 seconds.
fn with_a_step_and_back() -> NamedTempFile {
    let mut intervals = contention();
    for interval in &mut intervals[4..8] {
        interval.clock = WallClock::new(0, period(0, 0).start_unix_ns + YEAR_NS);
    }
    saved(&intervals)
}

fn saved(intervals: &[Interval]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let mut encoder = BlockEncoder::default();
    let blocks = Vec::from_iter(intervals.iter().map(|interval| encoder.encode(interval)));
    FileWriter::open(file.path()).unwrap().append(&blocks).unwrap();
    file
}

fn location(file: &NamedTempFile) -> Option<Location> {
    Some(Location::Path(file.path().to_owned()))
}

async fn report(file: &NamedTempFile) -> String {
    let page = NamedTempFile::new().unwrap();
    let args = ExtractArgs {
        source: FromArgs { from: location(file), token_file: None },
        period: PeriodArgs { since: None, until: None, at: None },
        duration: None,
        output: page.path().to_owned(),
    };
    super::report::report(&args).await.unwrap();
    fs::read_to_string(page.path()).unwrap()
}

#[tokio::test]
async fn a_report_draws_the_time_that_has_data() {
    let page = report(&with_a_step_and_back()).await;
    for expected in [
        "2026-12-25 10:00:00 to 10:02:00 UTC and 2027-12-25 10:00:40 to 10:01:20 UTC",
        "The clock was set back from 2027-12-25 10:01:20 UTC to 2026-12-25 10:01:20 UTC.",
        // These are labels on the axis.
        "\n2026-12-25 10:00\n",
        "\n10:01:00\n",
        "\n2027-12-25 10:00\n",
    ] {
        assert!(page.contains(expected), "{expected}");
    }
    assert!(!page.contains("came twice"));
}

#[tokio::test]
async fn a_diff_finds_the_usual_variation_across_a_clock_step() {
    let file = with_a_step_and_back();
    let args = DiffArgs {
        workload: None,
        source: FromArgs { from: location(&file), token_file: None },
        at: None,
        duration: None,
        against: location(&file),
        format: ReportFormat::Json,
    };
    super::diff::diff(&args).await.unwrap();
}

#[tokio::test]
async fn a_report_on_two_hosts_names_both_and_has_the_figures_of_one() {
    let mut intervals = [contention(), contention()];
    for (of_host, name) in intervals.iter_mut().zip(["oak", "birch"]) {
        for interval in of_host {
            Arc::make_mut(&mut interval.schema).node_name = Some(name.to_owned());
            interval.clock = WallClock::new(0, period(0, 0).start_unix_ns + name.len() as u64);
        }
    }
    let page = report(&saved(&intervals.concat())).await;
    assert!(page.contains("This is about birch, and leaves out oak (2026-12-25 10:00:00 to 10:02"));
    // `web` loses 4 s in each of one host's twelve intervals.
    assert!(page.contains("web lost 48.0s") && !page.contains("clock was set"));
}
