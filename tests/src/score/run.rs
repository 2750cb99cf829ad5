//! One run of some cases, side by side: a calm interval, the faults, and the live questions.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::advice::{self, Entries, Followed};
use super::cases::{Case, Plan, Unavailable};
use super::meter::{Figures, Period};
use super::questions::{self, Answer, Asker};
use super::stage::Stage;
use super::workload::Workload;
use super::{pause, pause_until, read_json, unix_s, write_json};
use crate::host;

/// Programs get this long after their first call before anything is recorded.
const WARM_UP: Duration = Duration::from_millis(500);

/// A live question measures for this share of an interval, so that it is done when the interval is.
const LIVE_SHARE: f64 = 0.9;

/// The agent's interval has surely ended this long after it was due to.
const INTERVAL_MARGIN: Duration = Duration::from_millis(50);

/// A run is void if other processes and steal took more of the CPUs. A quiet machine's own threads
/// and this harness stay well below that.
const MOST_OUTSIDE_SHARE: f64 = 0.1;

const RUN_FILE: &str = "run.json";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Settings {
    pub interval: Duration,
    pub advice: Option<Entries>,
    pub minds_outsiders: bool,
}

/// What a run leaves beside its recording.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub times: Times,
    /// The share of the CPUs that other processes and steal took, in the interval in which it was most.
    pub outside_share: f64,
    pub is_disturbed: bool,
    pub live_about_the_host: Answer,
    pub cases: Vec<Outcome>,
    /// The cases that this host cannot stage, each with the reason.
    pub skipped: Vec<(String, String)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub recording_start_unix_s: f64,
    /// The interval in which the fault was planted. It lasted for as long as the recording.
    pub fault: Period,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub case: String,
    /// The parent of its workloads.
    pub cgroup: String,
    pub calm: Option<Figures>,
    pub fault: Figures,
    /// Why the run shows nothing about this case, by its load's own figures.
    pub void: Option<String>,
    pub live_by_name: Answer,
    pub advice: Option<Followed>,
}

/// A case whose programs are running.
pub struct Staged<'a> {
    pub case: &'a Case,
    pub plan: Plan,
    pub stage: Stage,
}

/// Measures how much of the CPUs goes to anything but the staged workloads.
pub struct Outsiders {
    began: Instant,
    at_start_s: f64,
}

pub fn recording_in(folder: &Path) -> PathBuf {
    folder.join("recording")
}

impl Run {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(RUN_FILE).exists()
    }

    pub fn read(folder: &Path) -> Result<Self> {
        read_json(&folder.join(RUN_FILE))
    }
}

/// Runs the cases, and leaves the recording and a [`Run`] in `folder`.
pub fn run(cases: &[&Case], settings: Settings, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let recording = recording_in(folder);
    let top = Workload::top()?;
    let recorder = top.child("agent")?;
    let past = questions::has_flag("why", "--usual-from")?.then_some(recording.as_path());
    let mut skipped = Vec::new();
    let mut staged = stage_all(cases, &top, &mut skipped)?;
    let asker = choose_asker(&staged, &top)?;
    pause(WARM_UP)?;

    let agent = questions::start_recording(&recorder, &recording, settings.interval)?;
    let mut interval_end = Instant::now() + settings.interval + INTERVAL_MARGIN;
    let recording_start_unix_s = unix_s();
    let mut outside_share = 0.0;
    let mut calm = None;
    if staged.iter().any(|staged| staged.case.needs_a_past) {
        let outsiders = Outsiders::start(&top)?;
        pause_until(interval_end)?;
        interval_end += settings.interval;
        outside_share = outsiders.share(&top)?;
        calm = Some(Period::until_now(recording_start_unix_s));
    }

    let fault_start_unix_s = unix_s();
    let outsiders = Outsiders::start(&top)?;
    for Staged { case, plan, stage } in &mut staged {
        plan.plant(stage).with_context(|| format!("planting the fault of {}", case.name))?;
    }
    let planted_unix_s = unix_s();
    let (live_about_the_host, live_by_name) = ask_live(&asker, &staged, settings.interval, past)?;
    pause_until(interval_end)?;
    let measured = Period::until_now(planted_unix_s);
    outside_share = outsiders.share(&top)?.max(outside_share);
    agent.stop()?;

    let mut outcomes = Vec::new();
    for (staged, answer) in staged.iter_mut().zip(live_by_name) {
        staged.stage.check_processes().context(staged.case.name)?;
        outcomes.push(staged.outcome(calm, measured, answer)?);
    }
    if let Some(entries) = settings.advice {
        advice::follow(&staged, &mut outcomes, &live_about_the_host, entries, measured)?;
    }
    let end_unix_s = fault_start_unix_s + settings.interval.as_secs_f64();
    let fault = Period { start_unix_s: fault_start_unix_s, end_unix_s };
    let run = Run {
        times: Times { recording_start_unix_s, fault },
        outside_share,
        is_disturbed: settings.minds_outsiders && outside_share > MOST_OUTSIDE_SHARE,
        live_about_the_host,
        cases: outcomes,
        skipped,
    };
    write_json(&folder.join(RUN_FILE), &run)
}

/// Starts each case's programs, and returns once every load has been served.
fn stage_all<'a>(
    cases: &[&'a Case],
    top: &Workload,
    skipped: &mut Vec<(String, String)>,
) -> Result<Vec<Staged<'a>>> {
    let mut staged = Vec::new();
    for &case in cases {
        let mut stage = Stage::new(top, case.name)?;
        match (case.stage)(&mut stage) {
            Ok(plan) => staged.push(Staged { case, plan, stage }),
            Err(err) if err.is::<Unavailable>() => {
                skipped.push((case.name.into(), err.to_string()))
            }
            Err(err) => return Err(err.context(format!("staging {}", case.name))),
        }
    }
    for Staged { case, plan, stage } in &mut staged {
        stage.wait_until(&format!("the load of {}", case.name), || plan.load.has_served())?;
    }
    Ok(staged)
}

fn choose_asker(staged: &[Staged], top: &Workload) -> Result<Asker> {
    if let Some(asker) = staged.iter().find_map(|staged| staged.plan.asker.clone()) {
        return Ok(asker);
    }
    let workload = top.child("operator")?;
    // Starting a question for each case takes seconds of CPU. That must not be one more fault.
    // An emulator may have no CPU to spare, and the questions would never start.
    if staged.len() > 1 && host::require_guest().is_err() {
        workload.set("cpu.idle", 1)?;
    }
    Ok(Asker { workload, cpu_group: None })
}

/// Asks about the host with a past, and as a rule about each subject without. The questions start one
/// after another, so that loading their programs takes at most one CPU from the workloads.
fn ask_live(
    asker: &Asker,
    staged: &[Staged],
    interval: Duration,
    past: Option<&Path>,
) -> Result<(Answer, Vec<Answer>)> {
    let duration = interval.mul_f64(LIVE_SHARE);
    let about_the_host = asker.start("", duration, past)?;
    let by_name = staged.iter().map(|staged| {
        let past = past.filter(|_| staged.case.is_told_by_its_past);
        asker.start(&staged.subject_path(), duration, past)
    });
    let by_name = by_name.collect::<Result<Vec<_>>>()?;
    pause(duration)?;
    let by_name = by_name.into_iter().map(|why| why.wait().map(Answer::json));
    Ok((Answer::json(about_the_host.wait()?), by_name.collect::<Result<_>>()?))
}

impl Staged<'_> {
    pub fn subject_path(&self) -> String {
        format!("{}/{}", self.stage.top().path(), self.case.expected.subject)
    }

    fn outcome(&self, calm: Option<Period>, fault: Period, answer: Answer) -> Result<Outcome> {
        let calm = calm.map(|period| self.plan.load.figures(period)).transpose()?;
        let during_fault = self.plan.load.figures(fault)?;
        let mut void = None;
        if self.plan.hurts_the_load {
            let calm = calm.context("a fault needs a calm interval before it")?;
            if !calm.is_working() {
                void = Some("the load failed before the fault".to_owned());
            } else if !during_fault.is_worse_than(&calm) {
                void = Some("the fault did not hurt".to_owned());
            }
        }
        if let Some((meter, promise_s)) = &self.plan.promise {
            let figures = meter.figures(fault)?;
            if !figures.is_served_within(*promise_s) {
                void = Some(format!("it was not served within {promise_s} s: {figures}"));
            }
        }
        Ok(Outcome {
            case: self.case.name.to_owned(),
            cgroup: self.stage.top().path().to_owned(),
            calm,
            fault: during_fault,
            void,
            live_by_name: answer,
            advice: None,
        })
    }
}

impl Outsiders {
    pub fn start(own: &Workload) -> Result<Self> {
        Ok(Self { began: Instant::now(), at_start_s: host::busy_s()? - own.cpu_s()? })
    }

    pub fn share(&self, own: &Workload) -> Result<f64> {
        let taken_s = host::busy_s()? - own.cpu_s()? - self.at_start_s;
        Ok(taken_s / (self.began.elapsed().as_secs_f64() * host::cpus()? as f64))
    }
}
