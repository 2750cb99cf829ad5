//! A long stretch of mixed, healthy load, in which `why` must find nothing.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::Value;

use super::expected::Expected;
use super::grade::{Grader, entries, text};
use super::meter::{Meter, Pace, Period};
use super::questions::{self, Answer, Asker, ask_recording, time};
use super::run::{Outsiders, recording_in};
use super::stage::{Stage, program};
use super::workload::Workload;
use super::{pause, unix_s, write_json};
use crate::host;

const STEERING_PERIOD: Duration = Duration::from_secs(3);

/// The load finds its level in this many periods, before anything is recorded.
const FIRST_STEPS: u32 = 4;

/// After those, one step changes the rate by at most this factor.
const LARGEST_STEP: f64 = 1.1;

/// The load wanders this far around its share, in waves of this length.
const WAVE_HEIGHT: f64 = 0.15;
const WAVE_S: f64 = 400.0;

/// A live question is asked once in this many intervals.
const INTERVALS_PER_QUESTION: u32 = 12;

/// The chain's rate at the start, and the least that it is steered to.
const FIRST_RATE: f64 = 100.0;
const LEAST_RATE: f64 = 10.0;

/// Steers the chain's rate, so that the host is as busy as was asked. The batch job takes only what is
/// spare, so its time does not count.
struct Steering {
    chain: Meter,
    batch: Workload,
    rate: f64,
}

/// Prints what `why` reported, and returns whether that was nothing. `share` is of the host's CPUs.
pub fn run(length: Duration, share: f64, interval: Duration, folder: &Path) -> Result<bool> {
    fs::create_dir_all(folder)?;
    let recording = recording_in(folder);
    let top = Workload::top()?;
    let asker = Asker { workload: top.child("tools")?, cpu_group: None };
    let past = questions::has_flag("why", "--usual-from")?.then_some(recording.as_path());
    let mut stage = Stage::new(&top, "calm")?;
    let (mut steering, database) = start_the_mix(&mut stage)?;
    for _ in 0..FIRST_STEPS {
        steering.step(share, f64::INFINITY)?;
    }

    let agent = questions::start_recording(&asker.workload, &recording, interval)?;
    let (began, start_unix_s) = (Instant::now(), unix_s());
    let outsiders = Outsiders::start(&top)?;
    let mut shares = Vec::new();
    let mut live = Vec::new();
    let mut next_question = began + (interval * INTERVALS_PER_QUESTION).min(length / 2);
    while began.elapsed() < length {
        if Instant::now() >= next_question {
            live.push(asker.start("", interval, past)?);
            next_question += interval * INTERVALS_PER_QUESTION;
        }
        let phase = std::f64::consts::TAU * began.elapsed().as_secs_f64() / WAVE_S;
        shares.push(steering.step(share * (1.0 + WAVE_HEIGHT * phase.sin()), LARGEST_STEP)?);
        stage.check_processes()?;
    }
    let live = live.into_iter().map(|why| why.wait().map(Answer::json));
    let live = live.collect::<Result<Vec<_>>>()?;
    agent.stop()?;

    let period = Period::until_now(start_unix_s);
    println!(
        "The host was {:.0}% busy without the batch job. Outsiders and steal took {:.0}%.",
        100.0 * shares.iter().sum::<f64>() / shares.len() as f64,
        100.0 * outsiders.share(&top)?.max(0.0)
    );
    println!("The chain: {}", steering.chain.figures(period)?);
    println!("PostgreSQL: {}", database.figures(period)?);
    let since = format!("--since {}", time(start_unix_s));
    let recorded = ask_recording(&recording, &format!("{since} --format json"))?;
    if let Answer::Text(lines) = ask_recording(&recording, &since)? {
        println!("\n{}\n", lines.join("\n"));
    }
    let answers = serde_json::json!({ "recorded": recorded, "live": live });
    write_json(&folder.join("answers.json"), &answers)?;
    report(stage.top().path(), &recorded, &live)
}

/// Returns the means to steer it, and the database's load.
fn start_the_mix(stage: &mut Stage) -> Result<(Steering, Meter)> {
    let cpus = host::cpus()?;
    let database = stage.postgres("postgres")?;
    let transactions = database.bench(stage, "shop", 100)?;
    let cache = stage.redis("redis")?;
    let replicas = (0..cpus).map(|number| stage.node(&format!("api-{number}"), 2.0, Some(cache)));
    let replicas = replicas.collect::<Result<Vec<_>>>()?;
    let front = stage.nginx("nginx", &replicas)?;
    let callers = 12 * u32::try_from(cpus)?;
    let chain =
        stage.calls("users", Pace::Open(FIRST_RATE, callers), &format!("http {front} /"))?;
    stage.log_pipe("app", "log-reader", 50.0)?;

    let data = stage.random_file("data", 2 << 20)?;
    let rotate = format!("while sleep 17; do gzip -c {data}; done");
    stage.start_script("logrotate", &rotate)?;
    stage.start_script("check", &format!("while sleep 5; do sha256sum {data}; df /; done"))?;
    let batch = stage.workload("batch")?;
    batch.set("cpu.idle", 1)?;
    let stress = program("stress-ng")?;
    let job = format!("while sleep 200; do {} -q --cpu {cpus} -t 45; done", stress.display());
    stage.start_script("batch", &job)?;
    Ok((Steering { chain, batch, rate: FIRST_RATE }, transactions))
}

impl Steering {
    /// Waits for one period, and returns the share of the host that was busy in it.
    fn step(&mut self, wanted_share: f64, largest_step: f64) -> Result<f64> {
        let all_but_the_batch = Outsiders::start(&self.batch)?;
        pause(STEERING_PERIOD)?;
        let share = all_but_the_batch.share(&self.batch)?.max(0.01);
        let step = (wanted_share / share).clamp(1.0 / largest_step, largest_step);
        self.rate = (self.rate * step).max(LEAST_RATE);
        self.chain.set_rate(self.rate)?;
        Ok(share)
    }
}

/// Counts what the answers say of the workloads below `cgroup`. Returns whether that is nothing.
fn report(cgroup: &str, recorded: &Answer, live: &[Answer]) -> Result<bool> {
    let grader = Grader { expected: &Expected::healthy(""), cgroup };
    let own = |answer: &Answer| match answer {
        Answer::Error(error) => bail!("`why` failed: {error}"),
        _ => Ok(Vec::from_iter(answer.lines().iter().filter(|line| grader.is_own(line)).cloned())),
    };
    let recorded = own(recorded)?;
    let live = live.iter().map(own).collect::<Result<Vec<_>>>()?;
    for line in live.iter().flatten() {
        println!("live, at {}: {}", text(&line["time"]), text(&line["summary"]));
    }
    let episodes = Vec::from_iter(recorded.iter().flat_map(episodes_of));
    let standing = episodes.iter().filter(|episode| episode["standing"] == true).count();
    let alarms = live.iter().filter(|lines| !lines.is_empty()).count();
    println!(
        "From the recording: {} incidents and {standing} standing problems, counted for each of {} \
         workloads.",
        episodes.len() - standing,
        recorded.len()
    );
    println!("Live: {alarms} of {} answers reported trouble.", live.len());
    Ok(recorded.is_empty() && alarms == 0)
}

/// A line with no episodes counts as one.
fn episodes_of(line: &Value) -> Vec<&Value> {
    let episodes = Vec::from_iter(entries(&line["episodes"]));
    if episodes.is_empty() { vec![line] } else { episodes }
}
