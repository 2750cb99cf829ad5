//! Stages incidents and healthy hosts with real programs, and grades what `why` says of them.

mod tally;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use cgmeter_tests::score::advice::Entries;
use cgmeter_tests::score::cases::{self, Case};
use cgmeter_tests::score::run::{self, Run, Settings};
use cgmeter_tests::score::{calm, catch_interrupts, check_interrupt, in_guest, stage};
use clap::Parser;

use crate::tally::Tally;

/// A run that outsiders disturbed is tried this many times in all.
const ATTEMPTS: u32 = 3;

#[derive(Parser)]
#[command(name = "cargo xtask score")]
struct Options {
    /// Only the cases whose name contains one of these, or whose group has that name
    names: Vec<String>,
    /// List the cases, and run none
    #[arg(long)]
    list: bool,
    /// How many times to run each case
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Keep each run's recording, answers and figures in a folder below DIR
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Stage nothing. Ask the recordings that were kept in DIR again, and grade all again
    #[arg(long, value_name = "DIR", conflicts_with_all = ["keep", "runs", "advice", "calm"])]
    regrade: Option<PathBuf>,
    /// Save each case's last run that is not void in tests/corpus
    #[arg(long)]
    corpus: bool,
    /// After each fault, do what was advised, and measure what comes of it
    #[arg(long)]
    advice: bool,
    /// Follow only the first advice that has a value
    #[arg(long, requires = "advice")]
    first_advice_only: bool,
    /// Instead of the cases, run a healthy mix for this long, and count what `why` reports
    #[arg(long, value_name = "D", value_parser = humantime::parse_duration)]
    #[arg(conflicts_with_all = ["names", "runs", "advice", "corpus"])]
    calm: Option<Duration>,
    /// The share of the host's CPUs that the healthy mix keeps busy
    #[arg(long, default_value = "30%", value_parser = parse_share, requires = "calm")]
    load: f64,
    /// The agent's interval. A shorter one is only for trying out a case
    #[arg(long, value_name = "D", default_value = "10s", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Count a run even if other processes or steal took a tenth of the CPUs
    #[arg(long)]
    ignore_outsiders: bool,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let all = cases::all();
    let chosen = choose(&all, &options.names)?;
    if options.list {
        for case in chosen {
            println!("{:32}{}", case.name, case.group.unwrap_or_default());
        }
        return Ok(ExitCode::SUCCESS);
    }

    catch_interrupts()?;
    let mut tally = Tally::new(chosen.clone(), options.corpus);
    if let Some(kept) = &options.regrade {
        regrade(kept, &mut tally)?;
        return Ok(exit_code(tally.print()));
    }

    stage::isolate()?;
    let scratch = tempfile::tempdir()?;
    let kept = std::path::absolute(options.keep.as_deref().unwrap_or(scratch.path()))?;
    fs::create_dir_all(&kept).with_context(|| format!("making {}", kept.display()))?;
    if let Some(length) = options.calm {
        let folder = kept.join(new_folder(&kept, "calm"));
        return Ok(exit_code(calm::run(length, options.load, options.interval, &folder)?));
    }
    let rounds = (1..=options.runs).try_for_each(|round| {
        let began = Instant::now();
        run_round(&chosen, options.settings(), &kept, &mut tally)?;
        println!("Round {round} took {} s.", began.elapsed().as_secs());
        anyhow::Ok(())
    });
    // What was graded before a Ctrl-C is worth having.
    let is_all_right = tally.print();
    rounds.map(|()| exit_code(is_all_right))
}

impl Options {
    fn settings(&self) -> Settings {
        let entries = if self.first_advice_only { Entries::First } else { Entries::All };
        Settings {
            interval: self.interval,
            advice: self.advice.then_some(entries),
            minds_outsiders: !self.ignore_outsiders,
        }
    }
}

fn choose<'a>(all: &'a [Case], names: &[String]) -> Result<Vec<&'a Case>> {
    let is_meant = |case: &Case, name: &str| case.name.contains(name) || case.group == Some(name);
    for name in names {
        ensure!(
            all.iter().any(|case| is_meant(case, name)),
            "no case is called `{name}`; try --list"
        );
    }
    let is_chosen =
        |case: &&Case| names.is_empty() || names.iter().any(|name| is_meant(case, name));
    Ok(all.iter().filter(is_chosen).collect())
}

/// A run that fails is reported, and the others go on.
fn run_round(chosen: &[&Case], settings: Settings, kept: &Path, tally: &mut Tally) -> Result<()> {
    let mut guest_runs = Vec::new();
    for cases in cases::into_runs(chosen) {
        let name = cases[0].group.unwrap_or(cases[0].name);
        if cases[0].needs_a_guest {
            guest_runs.push((new_folder(kept, name), cases));
            continue;
        }
        for _ in 0..ATTEMPTS {
            let folder = kept.join(new_folder(kept, name));
            let ran = run::run(&cases, settings, &folder);
            check_interrupt()?;
            match ran {
                Ok(()) if tally.add(&folder)?.is_disturbed => continue,
                Ok(()) => {}
                Err(err) => tally.add_failure(name, &err),
            }
            break;
        }
    }
    if !guest_runs.is_empty() {
        let ran = in_guest::run(&guest_runs, settings, kept);
        check_interrupt()?;
        let reason = ran.err().unwrap_or(anyhow!("see the guest's console above"));
        for (name, _) in guest_runs {
            let folder = kept.join(&name);
            if Run::is_in(&folder) {
                tally.add(&folder)?;
            } else {
                tally.add_failure(&name.to_string_lossy(), &reason);
            }
        }
    }
    Ok(())
}

fn regrade(kept: &Path, tally: &mut Tally) -> Result<()> {
    let entries = fs::read_dir(kept).with_context(|| format!("reading {}", kept.display()))?;
    let mut folders = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    folders.push(kept.to_owned());
    folders.retain(|folder| Run::is_in(folder));
    folders.sort();
    ensure!(!folders.is_empty(), "{} has no runs", kept.display());
    for folder in folders {
        check_interrupt()?;
        tally.add(&folder)?;
    }
    Ok(())
}

/// A name such as `states-03` that `kept` does not have yet.
fn new_folder(kept: &Path, name: &str) -> PathBuf {
    let mut numbered = (1..).map(|number| PathBuf::from(format!("{name}-{number:02}")));
    numbered.find(|folder| !kept.join(folder).exists()).expect("the numbers do not end")
}

fn parse_share(text: &str) -> Result<f64> {
    let percent: f64 = text.strip_suffix('%').context("give a percentage, such as 30%")?.parse()?;
    ensure!((1.0..100.0).contains(&percent), "it must be from 1% to 99%");
    Ok(percent / 100.0)
}

fn exit_code(is_good: bool) -> ExitCode {
    if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
