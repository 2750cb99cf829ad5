//! `cgmeter why`: gathers the evidence on one workload or on all, now or in the past.

use std::ops::ControlFlow;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_collect::probe::mono_ns;
use cgmeter_collect::{Collector, LookPolicy, Running, Schedule};
use cgmeter_diagnose::{
    Coverage, Diagnoser, Diagnosis, EpisodeFinder, LongStretch, MatchQuality, Stretch,
};
use cgmeter_model::{Interval, Period};
use cgmeter_store::{Continuity, Store};
use log::info;

use super::live::Live;
use super::past::{self, Past};
use super::progress::ProgressBar;
use super::stored_filter::StoredFilter;
use super::{BadSettings, StopSignals};
use crate::cli::{ReportFormat, WhyArgs};
use crate::view::why::{HostReport, Reports};
use crate::view::{continuity, folded, times};

/// The measurement is cut into this many intervals, to tell bursts from a steady delay.
const INTERVALS: u32 = 20;

/// The limits on the length of those intervals, for a very short or very long `--duration`.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

/// The fewest intervals that are read on each side of the worst window. The worst stretch may
/// straddle two windows, and its late rows can follow it by some intervals.
const MARGIN_INTERVALS: u64 = 10;

/// A diagnoser that has been given a stretch of the past.
struct Gathered {
    diagnoser: Diagnoser,
    read: Continuity,
    /// What it has had to sum or leave out.
    notes: Vec<String>,
}

struct Answer {
    diagnoses: Vec<Diagnosis>,
    coverage: Coverage,
    /// What was read from the archive. It is `None` for a live measurement.
    read: Option<Continuity>,
}

pub async fn why(args: &WhyArgs) -> Result<ExitCode> {
    if args.source.past.from.is_none() && !args.period.is_given() {
        let mut diagnoser = Diagnoser::new(args.workload.as_deref());
        let mut signals = StopSignals::listen()?;
        signals.stop_with_the_terminal();
        measure(args, &mut diagnoser, &mut signals).await?;
        let answer = Answer::of(&diagnoser, Stretch::All, None)?;
        signals.print_all(&answer.render(args), args.format).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let past = Past::open(past::location(&args.source.past, past::flag_of(&args.period))?).await?;
    let past = past.with_filter(StoredFilter::of(&args.source.measure)?);
    let is_search = args.period.is_given() && args.period.at.is_none();
    let answer = if is_search { search(args, &past).await } else { one_moment(args, &past).await };
    past.filter.borrow().warn_of_unmatched();
    let answer = answer.map_err(|err| past.allow_for_withheld(err))?;
    super::print_all(&answer.render(args), args.format)?;
    Ok(ExitCode::SUCCESS)
}

impl Answer {
    fn of(diagnoser: &Diagnoser, stretch: Stretch, read: Option<Continuity>) -> Result<Self> {
        Ok(Self {
            diagnoses: diagnoser.conclude(stretch)?,
            coverage: diagnoser.coverage(stretch)?,
            read,
        })
    }

    fn render(self, args: &WhyArgs) -> String {
        let Self { mut diagnoses, mut coverage, read } = self;
        if let Some(read) = &read {
            coverage.notes.splice(0..0, continuity::notes(read));
            // JSON has a line for each workload. If there is none, the notes go to the log.
            if diagnoses.is_empty() && matches!(args.format, ReportFormat::Json) {
                past::warn_of_gaps(read);
            }
        }
        for diagnosis in &mut diagnoses {
            diagnosis.coverage = coverage.clone();
        }
        let mut reports = Reports::new(diagnoses, args.source.measure.culprits.into());
        reports.gaps = read.map(|read| [read.gaps, read.damaged].concat());
        match args.format {
            ReportFormat::Json => {
                reports.iter().map(|report| format!("{}\n", report.to_json())).collect()
            }
            ReportFormat::Table if args.workload.is_some() => {
                reports.iter().map(|report| report.to_string()).collect()
            }
            ReportFormat::Table => {
                HostReport { reports: &reports, coverage: &coverage }.to_string()
            }
        }
    }
}

/// Diagnoses the time that `--at` gives, or else the archive's latest.
async fn one_moment(args: &WhyArgs, past: &Past) -> Result<Answer> {
    let period = past.period(&args.period, Some(args.duration))?;
    let unix_ns =
        if args.period.at.is_some() { period.middle_unix_ns() } else { period.end_unix_ns };
    let diagnoser = Diagnoser::new(args.workload.as_deref());
    let Gathered { diagnoser, read, notes } =
        gather(past, diagnoser, period, (unix_ns, period), |_| true).await?;
    let is_in_gap = read.gaps.iter().chain(&read.damaged).any(|gap| gap.contains(unix_ns));
    ensure!(
        !is_in_gap,
        "{} has no data at {}. {}",
        past.location,
        times::moment(unix_ns),
        continuity::notes(&read).join(" ")
    );
    let mut answer = Answer::of(&diagnoser, Stretch::Around(unix_ns, period), Some(read))?;
    answer.coverage.notes.extend(notes);
    Ok(answer)
}

/// Gives the diagnoser the wanted intervals of `period`. If they do not fit in memory, it gives it
/// one sum instead, of the stretch around a time.
async fn gather(
    past: &Past,
    mut diagnoser: Diagnoser,
    period: Period,
    (unix_ns, stretch): (u64, Period),
    is_wanted: impl Fn(&Interval) -> bool,
) -> Result<Gathered> {
    let read = past.read_while(period, true, |interval| {
        if is_wanted(&interval) {
            diagnoser.add_interval(interval);
        }
        Ok(if diagnoser.is_full() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    let read = read.await?;
    if !diagnoser.is_full() {
        return Ok(Gathered { diagnoser, read, notes: Vec::new() });
    }

    let sum = async |long: &mut LongStretch| {
        let add = |interval| {
            if is_wanted(&interval) {
                long.add_interval(interval);
            }
        };
        past.read(stretch, add).await
    };
    let mut long = LongStretch::new(diagnoser, unix_ns, stretch);
    let mut read = sum(&mut long).await?;
    if long.start_again() {
        read = sum(&mut long).await?;
    }
    let notes = folded::long_stretch_notes(long.folded_count());
    Ok(Gathered { diagnoser: long.into_diagnoser(), read, notes })
}

/// Searches a period for episodes. For one workload, it also diagnoses the worst stretch.
async fn search(args: &WhyArgs, past: &Past) -> Result<Answer> {
    let period = past.period(&args.period, None)?;
    let mut finder = EpisodeFinder::new(args.workload.as_deref(), args.duration);
    let read = past.read(period, |interval| finder.add_interval(interval)).await?;
    finder.end_window();
    let mut coverage = finder.coverage()?;
    let search_notes = folded::search_notes(&finder);
    if args.workload.is_none() {
        coverage.notes.extend(search_notes);
        return Ok(Answer { diagnoses: finder.into_diagnoses()?, coverage, read: Some(read) });
    }

    let found = finder.into_found()?;
    let worst = found.worst;
    let worst_with_margin =
        |margin_ns: u64| Period::around(worst.middle_unix_ns(), worst.ns() + 2 * margin_ns);
    let margin_ns = worst.ns().max(MARGIN_INTERVALS * past.archive.extent.last.ns());
    let surroundings = worst_with_margin(margin_ns)
        .union(Period::before(found.reported_unix_ns, 1))
        .intersection(period);
    // If the clock was set back, other intervals have the same times.
    let is_wanted = |interval: &Interval| interval.clock == found.clock;
    let diagnoser = Diagnoser::of_subject(&found.subject);
    let Gathered { diagnoser, notes, .. } =
        gather(past, diagnoser, surroundings, (worst.middle_unix_ns(), worst), is_wanted).await?;

    let worst_stretch = Stretch::Worst(args.duration, worst_with_margin(worst.ns() / 2));
    let mut answer = Answer::of(&diagnoser, worst_stretch, None)?;
    // A workload that sleeps on another waits little itself, so the stretch with the most harm can
    // be a calm one beside the episode. In that case the worst window itself is diagnosed.
    let has_no_cause = answer.diagnoses.iter().all(|diagnosis| diagnosis.causes.is_empty());
    if has_no_cause && !found.episodes.is_empty() {
        answer = Answer::of(&diagnoser, Stretch::Around(worst.middle_unix_ns(), worst), None)?;
    }
    for diagnosis in &mut answer.diagnoses {
        diagnosis.episodes.clone_from(&found.episodes);
        diagnosis.other_matches.clone_from(&found.other_matches);
    }
    coverage.notes.extend(notes.into_iter().chain(search_notes));
    Ok(Answer { coverage, read: Some(read), ..answer })
}

/// Measures for `--duration`. Ctrl-C ends the measurement early, and keeps what was measured.
async fn measure(
    args: &WhyArgs,
    diagnoser: &mut Diagnoser,
    signals: &mut StopSignals,
) -> Result<()> {
    let interval = (args.duration / INTERVALS).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
    let mut settings = args.source.measure.settings(&[], Duration::ZERO).map_err(BadSettings)?;
    settings.sources.interval = Some(interval);
    if settings.looks != LookPolicy::Never {
        settings.looks = LookPolicy::Always;
    }
    let mut collector = Collector::start(settings)?;
    if let Some(query) = &args.workload {
        diagnoser.set_process_workloads(collector.workloads_of_process(query.trim()));
    }
    // Workloads that neither run nor wait are in no interval, but the user may ask about them too.
    let subjects = collector.pending_workloads()?;
    let named = |now_ns| subjects.iter().filter_map(move |it| it.workload(now_ns));
    diagnoser.add_workloads(named(mono_ns()), past::now_unix_ns());
    diagnoser.check_unambiguous(MatchQuality::IdOrProcess)?;
    collector.focus_on(diagnoser.subjects());
    let schedule = Schedule { interval: Some(interval), duration: Some(args.duration) };
    let mut store: Box<dyn Store> = Box::new(Live(Running::spawn(collector, schedule)?));

    let label = format!("measuring for {}", humantime::format_duration(args.duration));
    let mut bar = ProgressBar::new(label.clone());
    if !bar.is_visible {
        info!("{label}");
    }
    let mut elapsed_ns = 0;
    loop {
        bar.show(elapsed_ns, args.duration.as_nanos() as u64);
        tokio::select! {
            _ = signals.next() => store.stop(),
            interval = store.next() => {
                let Some(interval) = interval.transpose()? else { break };
                elapsed_ns += interval.span.ns();
                diagnoser.add_interval(interval);
                // If every name has been looked up and none matches, measuring on cannot help.
                if diagnoser.check_found().is_err() && named(mono_ns()).count() == subjects.len() {
                    diagnoser.add_workloads(named(mono_ns()), past::now_unix_ns());
                    if diagnoser.check_found().is_err() {
                        store.stop();
                    }
                }
            }
        }
    }
    drop(bar);
    store.finish()?;
    diagnoser.add_workloads(named(u64::MAX), past::now_unix_ns());
    Ok(())
}
