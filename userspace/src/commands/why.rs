//! `cgmeter why`: gathers the evidence on one workload or on all, now or in the past.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_collect::probe::mono_ns;
use cgmeter_collect::{Collector, LookPolicy, Running, Schedule};
use cgmeter_diagnose::{Diagnoser, MatchQuality, Search, Usual};
use cgmeter_model::Period;
use cgmeter_store::{Continuity, Location, Store};
use log::info;

use super::live::Live;
use super::past::{self, Past};
use super::progress::ProgressBar;
use super::stored_filter::StoredFilter;
use super::usual::{self, PendingUsual};
use super::{BadSettings, StopSignals, priority};
use crate::cli::{ReportFormat, WhyArgs};
use crate::view::why::Reports;
use crate::view::{continuity, folded, times};

/// The measurement is cut into this many intervals, to tell bursts from a steady delay.
const INTERVALS: u32 = 20;

/// The limits on the length of those intervals, for a very short or very long `--duration`.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

pub async fn why(args: &WhyArgs) -> Result<ExitCode> {
    if args.source.past.from.is_none() && !args.period.is_given() {
        let mut signals = StopSignals::listen()?;
        signals.stop_with_the_terminal();
        let reports = live(args, &mut signals).await?;
        signals.print_all(&render(&reports, args), args.format).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let past = Past::open(past::location(&args.source.past, past::flag_of(&args.period))?).await?;
    let past = past.with_filter(StoredFilter::of(&args.source.measure)?);
    let is_search = args.period.is_given() && args.period.at.is_none();
    let answer = if is_search { search(args, &past).await } else { one_moment(args, &past).await };
    past.filter.borrow().warn_of_unmatched();
    let (mut reports, read) = answer.map_err(|err| past.allow_for_withheld(err))?;
    // JSON has a line for each workload. If there is none, the notes go to the log.
    if reports.iter().next().is_none() && matches!(args.format, ReportFormat::Json) {
        past::warn_of_gaps(&read);
    }
    reports.gaps = Some([read.gaps, read.damaged].concat());
    super::print_all(&render(&reports, args), args.format)?;
    Ok(ExitCode::SUCCESS)
}

fn render(reports: &Reports, args: &WhyArgs) -> String {
    match args.format {
        ReportFormat::Json => {
            reports.iter().map(|report| format!("{}\n", report.to_json())).collect()
        }
        ReportFormat::Table if args.workload.is_some() => reports.of_the_workload(args.details),
        ReportFormat::Table => reports.of_the_host(args.details),
    }
}

async fn live(args: &WhyArgs, signals: &mut StopSignals) -> Result<Reports> {
    if let Err(err) = priority::keep_up_with_a_crowd() {
        info!("{err:#}");
    }
    let location = match &args.usual_from {
        Some(location) => Some(past::with_token(location, &args.source.past)?),
        None => past::local_recording(),
    };
    let read_usual =
        |location: &Location| PendingUsual::read(location.clone(), past::now_unix_ns());
    let pending = location.as_ref().map(read_usual).transpose()?;
    let mut diagnoser = Diagnoser::new(args.workload.as_deref());
    measure(args, &mut diagnoser, signals).await?;

    let mut caveats = folded::stretch_notes(diagnoser.folded_count());
    let mut usual = Usual::default();
    if let Some((location, pending)) = location.zip(pending) {
        match pending.finish().await {
            Ok(read) => usual = read,
            Err(err) => caveats.push(format!("The past in {location} cannot be used: {err:#}.")),
        }
    }
    Ok(Reports::new(diagnoser.conclude(&usual)?, caveats, args.source.measure.culprits.into()))
}

/// Diagnoses the time that `--at` gives, or else the archive's latest.
async fn one_moment(args: &WhyArgs, past: &Past) -> Result<(Reports, Continuity)> {
    let period = past.period(&args.period, Some(args.duration))?;
    let unix_ns =
        if args.period.at.is_some() { period.middle_unix_ns() } else { period.end_unix_ns };
    let mut diagnoser = Diagnoser::around(args.workload.as_deref(), unix_ns, period);
    let mut read = past.read(period, |interval| diagnoser.add_interval(interval)).await?;
    if diagnoser.start_again() {
        read = past.read(period, |interval| diagnoser.add_interval(interval)).await?;
    }
    let mut caveats = continuity::notes(&read);
    let is_in_gap = read.gaps.iter().chain(&read.damaged).any(|gap| gap.contains(unix_ns));
    ensure!(
        !is_in_gap,
        "{} has no data at {}. {}",
        past.location,
        times::moment(unix_ns),
        caveats.join(" ")
    );

    caveats.extend(folded::stretch_notes(diagnoser.folded_count()));
    let Period { start_unix_ns, .. } = diagnoser.period().unwrap_or(period);
    let answer = diagnoser.conclude(&usual::before(&past.archive, start_unix_ns).await?)?;
    Ok((Reports::new(answer, caveats, args.source.measure.culprits.into()), read))
}

/// Judges one window of the period after another.
async fn search(args: &WhyArgs, past: &Past) -> Result<(Reports, Continuity)> {
    let period = past.period(&args.period, None)?;
    let usual = usual::before(&past.archive, period.start_unix_ns).await?;
    let mut search = Search::new(args.workload.as_deref(), args.duration, usual);
    let read = past.read(period, |interval| search.add_interval(interval)).await?;
    search.end_window();
    let caveats = [continuity::notes(&read), folded::search_notes(&search)].concat();
    Ok((Reports::new(search.conclude()?, caveats, args.source.measure.culprits.into()), read))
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
