//! `cgmeter why`: gathers the evidence on one workload or on all, now or in the past.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_collect::probe::mono_ns;
use cgmeter_collect::{Collector, LookPolicy, Running, Schedule};
use cgmeter_diagnose::{Coverage, Diagnoser, Diagnosis, EpisodeFinder, MatchQuality, Stretch};
use cgmeter_model::{Interval, Period};
use cgmeter_store::{Continuity, Store};
use log::info;

use super::live::Live;
use super::past::{self, Past};
use super::progress::ProgressBar;
use super::{BadSettings, StopSignals};
use crate::cli::{ReportFormat, WhyArgs};
use crate::view::why::{HostReport, Reports};
use crate::view::{continuity, times};

/// The measurement is cut into this many intervals, to tell bursts from a steady delay.
const INTERVALS: u32 = 20;

/// What a search has to say if it had to forget.
pub const FORGOTTEN: &str = "There were too many episodes to keep, so the mildest are left out.";

struct Answer {
    diagnoses: Vec<Diagnosis>,
    coverage: Coverage,
    /// For the past.
    read: Option<Continuity>,
}

pub async fn why(args: &WhyArgs) -> Result<ExitCode> {
    if args.source.past.from.is_none() && !args.period.is_given() {
        let (mut diagnoser, mut signals) =
            (Diagnoser::new(args.workload.as_deref()), StopSignals::listen()?);
        measure(args, &mut diagnoser, &mut signals).await?;
        signals.print_all(Answer::of(&diagnoser, Stretch::All, None)?.render(args)).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let past = Past::open(past::location(&args.source.past, past::flag_of(&args.period))?).await?;
    let is_search = args.period.is_given() && args.period.at.is_none();
    let answer = if is_search { search(args, &past).await } else { one_moment(args, &past).await };
    super::print_all(answer?.render(args))?;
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
        coverage.notes.splice(0..0, read.iter().flat_map(continuity::notes));
        diagnoses.iter_mut().for_each(|diagnosis| diagnosis.coverage = coverage.clone());
        // With no workload to report on, JSON has no line to say it in.
        if diagnoses.is_empty() && matches!(args.format, ReportFormat::Json) {
            read.iter().for_each(past::warn_of_gaps);
        }
        let mut reports = Reports::new(diagnoses, args.source.measure.culprits.into());
        reports.gaps = read.map(|read| [read.gaps, read.damaged].concat());
        match args.format {
            ReportFormat::Json => {
                reports.iter().map(|report| format!("{}\n", report.to_json())).collect()
            }
            ReportFormat::Table if args.workload.is_some() => {
                reports.iter().map(|it| it.to_string()).collect()
            }
            ReportFormat::Table => {
                HostReport { reports: &reports, coverage: &coverage }.to_string()
            }
        }
    }
}

/// That of `--at`, or else the latest.
async fn one_moment(args: &WhyArgs, past: &Past) -> Result<Answer> {
    let period = past.period(&args.period, Some(args.duration))?;
    let mut diagnoser = Diagnoser::new(args.workload.as_deref());
    let read = past.read(period, |interval| diagnoser.add_interval(interval)).await?;
    let unix_ns =
        if args.period.at.is_some() { period.middle_unix_ns() } else { period.end_unix_ns };
    let lacking = read.gaps.iter().chain(&read.damaged).find(|gap| gap.contains(unix_ns));
    ensure!(
        lacking.is_none(),
        "{} has no data at {}\n{}",
        past.location,
        times::moment(unix_ns),
        continuity::notes(&read).join("\n")
    );
    Answer::of(&diagnoser, Stretch::Around(unix_ns, period), Some(read))
}

async fn search(args: &WhyArgs, past: &Past) -> Result<Answer> {
    let period = past.period(&args.period, None)?;
    let mut finder = EpisodeFinder::new(args.workload.as_deref(), args.duration);
    let read = past.read(period, |interval| finder.add_interval(interval)).await?;
    finder.end_window();
    let mut coverage = finder.coverage()?;
    let forgotten = finder.has_forgotten.then(|| FORGOTTEN.to_owned());
    if args.workload.is_none() {
        coverage.notes.extend(forgotten);
        return Ok(Answer { diagnoses: finder.into_diagnoses()?, coverage, read: Some(read) });
    }
    // The worst stretch may straddle two windows, and late rows can follow it by some intervals.
    let found = finder.into_found()?;
    let widened =
        |by_ns: u64| Period::around(found.worst.middle_unix_ns(), found.worst.ns() + 2 * by_ns);
    let margin_ns = found.worst.ns().max(u64::from(INTERVALS / 2) * past.archive.extent.last.ns());
    let context =
        widened(margin_ns).union(Period::before(found.reported_unix_ns, 1)).intersection(period);
    let mut diagnoser = Diagnoser::of_subject(&found.subject);
    let is_its_own = |it: &Interval| it.clock == found.clock;
    past.read(context, |interval| {
        Some(interval).filter(is_its_own).into_iter().for_each(|it| diagnoser.add_interval(it))
    })
    .await?;
    let mut answer =
        Answer::of(&diagnoser, Stretch::Worst(args.duration, widened(found.worst.ns() / 2)), None)?;
    // Harm alone can lead to a calm stretch beside it, as a workload that sleeps on another waits little itself.
    if !found.episodes.is_empty() && answer.diagnoses.iter().all(|it| it.causes.is_empty()) {
        answer = Answer::of(
            &diagnoser,
            Stretch::Around(found.worst.middle_unix_ns(), found.worst),
            None,
        )?;
    }
    answer.diagnoses.iter_mut().for_each(|it| it.episodes.clone_from(&found.episodes));
    let notes = answer.coverage.notes.into_iter().chain(forgotten).collect();
    Ok(Answer { coverage: Coverage { notes, ..coverage }, read: Some(read), ..answer })
}

/// Ctrl-C ends it early, with what there is.
async fn measure(
    args: &WhyArgs,
    diagnoser: &mut Diagnoser,
    signals: &mut StopSignals,
) -> Result<()> {
    let interval =
        (args.duration / INTERVALS).clamp(Duration::from_millis(100), Duration::from_secs(5));
    let mut settings = args.source.measure.settings(&[], Duration::ZERO).map_err(BadSettings)?;
    settings.sources.interval = Some(interval);
    if settings.looks != LookPolicy::Never {
        settings.looks = LookPolicy::Always;
    }
    let mut collector = Collector::start(settings)?;
    if let Some(query) = &args.workload {
        diagnoser.set_process_workloads(collector.workloads_of_process(query.trim()));
    }
    // Those that neither run nor wait are in no interval, and deserve an answer too.
    let subjects = collector.pending_workloads()?;
    let named = |now_ns| subjects.iter().filter_map(move |it| it.workload(now_ns));
    diagnoser.add_workloads(named(mono_ns()));
    diagnoser.check_unambiguous(MatchQuality::IdOrProcess)?;
    collector.progress.focus = diagnoser.subjects();
    let schedule = Schedule { interval: Some(interval), duration: Some(args.duration) };
    let mut store: Box<dyn Store> = Box::new(Live(Running::spawn(collector, schedule)?));

    let label = format!("measuring for {}", humantime::format_duration(args.duration));
    let (mut bar, mut elapsed_ns) = (ProgressBar::new(label.clone()), 0);
    if !bar.is_visible {
        info!("{label}");
    }
    loop {
        bar.show(elapsed_ns, args.duration.as_nanos() as u64);
        tokio::select! {
            _ = signals.next() => store.stop(),
            interval = store.next() => {
                let Some(interval) = interval.transpose()? else { break };
                elapsed_ns += interval.span.ns();
                diagnoser.add_interval(interval);
                // Once every name has been looked up, there is no point in measuring on.
                if diagnoser.check_found().is_err() && named(mono_ns()).count() == subjects.len() {
                    diagnoser.add_workloads(named(mono_ns()));
                    if diagnoser.check_found().is_err() {
                        store.stop();
                    }
                }
            }
        }
    }
    drop(bar);
    store.finish()?;
    diagnoser.add_workloads(named(u64::MAX));
    Ok(())
}
