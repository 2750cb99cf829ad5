//! Slowdowns that are planted, on two CPUs. Page faults stand for progress where there is no PMU.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::incidents::shell;
use crate::agent::{Agent, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::{close, host, wait_until};

const BY_FAULTS: &str = "--progress-event page-faults";

/// The victim has the last CPU. The antagonist shares the first with a decoy, which follows the same traffic.
pub struct Stage {
    loads: Vec<Process>,
    pub victim: Cgroup,
    pub antagonist: Cgroup,
    top: Cgroup,
    dir: TempDir,
}

impl Stage {
    pub fn slowed_by(percent: u32) -> Result<Self> {
        Self::start(&format!("slowed PAGE {percent}"), "neighbour --page PAGE")
    }

    /// In the arguments, `PAGE` and `FIFO` stand for files that the two loads share.
    fn start(victim_args: &str, antagonist_args: &str) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let top = Cgroup::fresh()?;
        shell(&format!("mkfifo {}/FIFO", dir.path().display()))?;
        let victim = top.child("victim")?;
        let antagonist = top.child("antagonist")?;
        let decoy = top.child("decoy")?;
        let load = |cgroup: &Cgroup, args: &str, cpu: usize| {
            let path_of = |name| dir.path().join(name).display().to_string();
            let args = args.replace("PAGE", &path_of("PAGE")).replace("FIFO", &path_of("FIFO"));
            Process::load(cgroup, &format!("{args} --cpu {cpu}"))
        };
        let loads = vec![
            load(&victim, victim_args, host::last_cpu()?)?,
            load(&antagonist, antagonist_args, 0)?,
            load(&decoy, "neighbour", 0)?,
        ];
        // The decoy's cgroup is removed with `top`.
        std::mem::forget(decoy);
        Ok(Self { loads, victim, antagonist, top, dir })
    }

    fn why(&self, flags: &str) -> Result<Value> {
        let answer =
            output(&mut cgmeter(&format!("why {} --format json {flags}", self.victim.path)))?
                .succeeded()?;
        let answer: Value = serde_json::from_str(&answer.stdout)?;
        println!(
            "{} {}\n{}\n{}",
            answer["summary"], answer["next_step"], answer["interference"], answer["notes"]
        );
        Ok(answer)
    }

    /// Expects the antagonist alone, and returns its slowdown. A hypervisor's steal can be a worse cause.
    fn blamed(&self, answer: &Value) -> Result<f64> {
        let causes = answer["causes"].as_array().context("no causes")?;
        let blames_the_antagonist = |cause: &Value| {
            cause["verdict"] == "interference"
                && cause["culprit"]["cgroup"] == *self.antagonist.path
        };
        let [found] = answer["interference"].as_array().map(Vec::as_slice).unwrap_or_default()
        else {
            anyhow::bail!("not one culprit in {answer}")
        };
        ensure!(
            causes.iter().any(blames_the_antagonist) && found["cgroup"] == *self.antagonist.path,
            "{answer}"
        );
        found["slowdown"].as_f64().context("no slowdown")
    }

    /// Expects that the victim's progress was sampled and nobody is blamed. Returns the answer.
    fn blames_nobody(&self, seconds: u32) -> Result<Value> {
        let answer = self.why(&format!("--duration {seconds}s {BY_FAULTS}"))?;
        // With too few samples, this is null.
        ensure!(answer["interference"] == serde_json::json!([]), "{answer}");
        ensure!(answer["verdict"] != "interference", "{answer}");
        Ok(answer)
    }
}

fn has_note(answer: &Value, words: &str) -> bool {
    answer["notes"].to_string().contains(words)
}

pub fn slowed_by_a_tenth() -> Result<()> {
    slowed_by(10)
}

pub fn slowed_by_three_tenths() -> Result<()> {
    slowed_by(30)
}

fn slowed_by(percent: u32) -> Result<()> {
    let stage = Stage::slowed_by(percent)?;
    let answer = stage.why(&format!("--duration 5s {BY_FAULTS}"))?;
    close("slowdown", stage.blamed(&answer)?, f64::from(percent) / 100.0, 20.0)?;
    // What it cost is the slowdown, for as long as the antagonist ran.
    let lost_s = answer["interference"][0]["seconds"].as_f64().context("no lost time")?;
    let ran_s = answer["cpu_s"].as_f64().context("no CPU time")?;
    let running = stage.antagonist.cpu_s()? / stage.victim.cpu_s()?;
    close(
        "its share of the running time",
        lost_s / ran_s,
        running * f64::from(percent) / 100.0,
        25.0,
    )
}

/// The victim changes pace at random, which must cast no suspicion on a neighbour, named or not.
pub fn phases_of_its_own() -> Result<()> {
    let answer =
        Stage::start("slowed PAGE 0 --phases", "neighbour --page PAGE")?.blames_nobody(5)?;
    ensure!(!has_note(&answer, "It is slower"), "{answer}");
    // Only an all-clear has this note, and steal can rightly be a cause.
    if answer["verdict"] == "none" {
        ensure!(has_note(&answer, "no neighbour was shown to slow it"), "{answer}");
    }
    Ok(())
}

pub fn slowed_by_its_own_calls() -> Result<()> {
    let stage = Stage::start("slowed PAGE 30 --calls FIFO", "neighbour --page PAGE --called FIFO")?;
    let answer = stage.blames_nobody(4)?;
    ensure!(has_note(&answer, "one wakes the other"), "{answer}");
    Ok(())
}

pub fn beside_one_that_always_runs() -> Result<()> {
    let mut stage = Stage::start("slowed PAGE 0", "spin")?;
    // With the decoy gone, nothing else takes its CPU for long.
    stage.loads.pop();
    let answer = stage.blames_nobody(4)?;
    ensure!(has_note(&answer, "antagonist always runs beside it"), "{answer}");
    let without_a_counter = stage.why("--duration 300ms -e cs")?;
    ensure!(without_a_counter["interference"].is_null(), "{without_a_counter}");
    Ok(())
}

/// A running agent finds the slowdown unasked, and `why` and `report` show it from the recording.
pub fn the_agent_finds_a_slowdown() -> Result<()> {
    let stage = Stage::slowed_by(30)?;
    let folder = stage.dir.path().join("recording");
    let page = stage.dir.path().join("report.html");
    let flags = format!(
        "run --interval 1s {BY_FAULTS} --include {} --record {}",
        stage.top.path,
        folder.display()
    );
    let agent = Agent::start(&mut cgmeter(&flags))?;
    let began = std::time::Instant::now();
    let from = format!("--from {}", folder.display());
    wait_until("a culprit", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        let rows =
            output(&mut cgmeter(&format!("stat --format json --duration 1s {from}")))?.stdout;
        Ok(rows.contains("\"slowdown\""))
    })?;
    println!("it took {:.1?}", began.elapsed());
    agent.stop()?;
    close(
        "slowdown",
        stage.blamed(&stage.why(&format!("--since 1h --duration 2s {from}"))?)?,
        0.3,
        20.0,
    )?;
    output(&mut cgmeter(&format!("report {from} -o {}", page.display())))?.succeeded()?;
    ensure!(std::fs::read_to_string(page)?.contains("of its speed while antagonist runs"));
    Ok(())
}

/// An emulated PMU has no true figure to give, so this asks only for the culprit.
pub fn slowed_in_instructions() -> Result<()> {
    let stage = Stage::start("slowed-instructions PAGE", "neighbour --page PAGE")?;
    let answer = stage.why("--duration 8s")?;
    ensure!(!answer["notes"].to_string().contains("Cycles were not counted"), "{answer}");
    stage.blamed(&answer)?;
    Ok(())
}
