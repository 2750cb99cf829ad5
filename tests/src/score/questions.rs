//! Starts the agent and asks `why`, as a user would.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::grade::{Grade, Grader, Mark};
use super::workload::Workload;
use crate::agent::{self, Agent, Finished};

/// The agent's own default.
pub const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);

/// What a question printed.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Json(Vec<Value>),
    Text(Vec<String>),
    Error(String),
}

/// Where live questions are asked from.
#[derive(Clone)]
pub struct Asker {
    pub workload: Workload,
    /// The group of v1's `cpu` controller that it is in, if that is not its own.
    pub cpu_group: Option<Workload>,
}

/// `cgmeter ARGS` with its default budget, even in a guest.
pub fn cgmeter(args: &str) -> Command {
    let mut command = agent::cgmeter(args);
    command.env_clear();
    command
}

/// Whether the binary's `command` takes `flag`.
pub fn has_flag(command: &str, flag: &str) -> Result<bool> {
    let help = cgmeter(&format!("{command} --help")).output()?;
    ensure!(help.status.success(), "`cgmeter {command} --help` failed");
    Ok(String::from_utf8_lossy(&help.stdout).contains(flag))
}

/// Returns once the first interval has begun.
pub fn start_recording(workload: &Workload, recording: &Path, interval: Duration) -> Result<Agent> {
    let mut command = cgmeter("run --record");
    command.arg(recording);
    if interval != DEFAULT_INTERVAL {
        command.arg(format!("--interval={}ms", interval.as_millis()));
    }
    workload.admit(&mut command)?;
    Agent::start(&mut command)
}

/// Runs `why ARGS` on a recording.
pub fn ask_recording(recording: &Path, args: &str) -> Result<Answer> {
    let output = cgmeter(&format!("why {args} --from")).arg(recording).output()?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let finished = Finished {
        status: output.status,
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    };
    Ok(if args.contains("--format json") { Answer::json(finished) } else { Answer::text(finished) })
}

/// A Unix time, as `--at` and `--since` take it.
pub fn time(unix_s: f64) -> String {
    format!("@{:.0}", 1e3 * unix_s)
}

impl Asker {
    /// Starts a live `why` about a cgroup, or the host. Returns once it is measuring.
    pub fn start(&self, about: &str, duration: Duration, past: Option<&Path>) -> Result<Agent> {
        let duration_ms = duration.as_millis();
        let mut command = cgmeter(&format!("why {about} --format json --duration {duration_ms}ms"));
        if let Some(past) = past {
            command.arg("--usual-from").arg(past);
        }
        self.workload.admit(&mut command)?;
        if let Some(cpu_group) = &self.cpu_group {
            cpu_group.schedule_command(&mut command)?;
        }
        let mut why = Agent::spawn(&mut command)?;
        crate::wait_until("`why` to start", || {
            super::check_interrupt()?;
            Ok(why.process.0.try_wait()?.is_some() || why.log().contains("counting on"))
        })?;
        Ok(why)
    }
}

impl Answer {
    pub fn json(finished: Finished) -> Self {
        if !finished.status.success() {
            return Self::error(&finished);
        }
        match finished.stdout.lines().map(serde_json::from_str).collect() {
            Ok(lines) => Self::Json(lines),
            Err(err) => Self::Error(format!("it is not JSON: {err}")),
        }
    }

    fn text(finished: Finished) -> Self {
        if !finished.status.success() {
            return Self::error(&finished);
        }
        Self::Text(finished.stdout.lines().map(str::to_owned).collect())
    }

    fn error(finished: &Finished) -> Self {
        let last_line = finished.stderr.lines().last().unwrap_or_default();
        Self::Error(format!("{}: {last_line}", finished.status))
    }

    pub fn lines(&self) -> &[Value] {
        match self {
            Self::Json(lines) => lines,
            Self::Text(_) | Self::Error(_) => &[],
        }
    }

    pub fn grade(&self, grader: &Grader) -> Mark {
        match self {
            Self::Error(error) => Mark::new(Grade::Missed, error),
            Self::Json(_) | Self::Text(_) => grader.grade(self.lines()),
        }
    }
}
