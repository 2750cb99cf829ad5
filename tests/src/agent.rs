//! Runs the built `cgmeter`, and reads what it prints.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, Uid};
use serde::Deserialize;
use tempfile::TempDir;

use crate::load::{Process, pin, set_fifo};
use crate::{binary, host, wait_for, wait_until};

const BYTES_PER_MIB: f64 = 1_048_576.0;

/// A running `cgmeter`, with all that it has printed so far.
pub struct Agent {
    pub process: Process,
    stdout: Capture,
    stderr: Capture,
}

/// A command that has exited.
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// A line of `stat --format json`.
#[derive(Clone, Debug, Deserialize)]
pub struct Row {
    pub time: String,
    pub interval_s: f64,
    pub cgroup: Option<String>,
    pub kind: String,
    pub name: String,
    pub attributes: BTreeMap<String, String>,
    pub cpu_s: f64,
    pub wait_s: f64,
    pub waits: f64,
    pub wait_p50_s: Option<f64>,
    pub wait_p99_s: Option<f64>,
    pub wait_coverage: Option<f64>,
    pub switches: BTreeMap<String, f64>,
    pub events: BTreeMap<String, Option<Count>>,
    pub metrics: BTreeMap<String, Option<f64>>,
    pub blame: Vec<Part>,
    pub caused_s: f64,
    pub quota: Option<BTreeMap<String, f64>>,
    pub stalls: Option<Vec<Stall>>,
    pub processes: Option<Vec<ListedProcess>>,
    #[serde(default)]
    pub replies: serde_json::Value,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ListedProcess {
    pub cpu_s: f64,
}

/// The part of a wait that is blamed on one cause.
#[derive(Clone, Debug, Deserialize)]
pub struct Part {
    pub cause: String,
    pub cgroup: Option<String>,
    pub seconds: f64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Stall {
    pub resource: String,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Count {
    pub count: f64,
    pub coverage: f64,
}

pub struct Rows(pub Vec<Row>);

/// `cgmeter ARGS`, with none of this process's environment.
pub fn cgmeter(args: &str) -> Command {
    let mut command = without_environment(binary("cgmeter"), args);
    // An emulator takes some fifty times as long over a switch, and the usual loads would all be
    // past the budget. The arm64 guests count instructions, or test the default.
    if !cfg!(target_arch = "aarch64") && host::require_guest().is_ok() {
        command.env("CGMETER_OVERHEAD_BUDGET", "50%");
    }
    command
}

fn without_environment(program: PathBuf, args: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args.split_whitespace()).env_clear().stdin(Stdio::null());
    command
}

/// Runs the agent on CPU 0 as a real-time task, so that no workload delays its readings.
pub fn prompt(mut command: Command) -> Command {
    // SAFETY: the closure makes two system calls and does not allocate.
    unsafe { command.pre_exec(|| pin(None, 0).and_then(|()| set_fifo(50))) };
    command
}

/// Runs the command with these limits on its open files.
pub fn with_open_files(mut command: Command, soft: u64, hard: u64) -> Command {
    let limit = Rlimit { current: Some(soft), maximum: Some(hard) };
    // SAFETY: the closure makes one system call and does not allocate.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    command
}

/// A copy of the agent that any user may run. The checkout may be closed to other users.
pub struct PublicCopy(TempDir);

impl PublicCopy {
    pub fn new() -> Result<Self> {
        let dir = tempfile::tempdir()?;
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755))?;
        fs::copy(binary("cgmeter"), dir.path().join("cgmeter"))?;
        Ok(Self(dir))
    }

    /// `cgmeter ARGS`, as a user who has only these capabilities.
    pub fn as_nobody(&self, args: &str, capabilities: CapabilitySet) -> Command {
        as_nobody(without_environment(self.0.path().join("cgmeter"), args), capabilities)
    }
}

/// Runs the command as a user who has only these capabilities.
pub fn as_nobody(mut command: Command, capabilities: CapabilitySet) -> Command {
    let drop_root = move || {
        let nobody = Uid::from_raw(65534);
        rustix::thread::set_keep_capabilities(true)?;
        rustix::thread::set_thread_res_uid(nobody, nobody, nobody)?;
        let sets = CapabilitySets {
            effective: capabilities,
            permitted: capabilities,
            inheritable: capabilities,
        };
        rustix::thread::set_capabilities(None, sets)?;
        for capability in capabilities.iter() {
            rustix::thread::configure_capability_in_ambient_set(capability, true)?;
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls and does not allocate.
    unsafe { command.pre_exec(drop_root) };
    command
}

/// Runs a command that ends by itself.
pub fn output(command: &mut Command) -> Result<Finished> {
    Agent::spawn(command)?.wait()
}

impl Agent {
    /// `cgmeter stat --format json ARGS`, once it is counting.
    pub fn stat(args: &str) -> Result<Self> {
        Self::start(&mut cgmeter(&format!("stat --format json {args}")))
    }

    /// Returns once the agent is counting.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut agent = Self::spawn(command)?;
        wait_until("the agent to start", || {
            let ended = agent.process.0.try_wait()?.is_some();
            Ok(ended || agent.log().contains("counting on"))
        })?;
        if agent.process.0.try_wait()?.is_some() {
            bail!("the agent did not start: {}", agent.wait()?.stderr);
        }
        Ok(agent)
    }

    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let stdout = Capture::start(process.0.stdout.take().context("no stdout")?);
        let stderr = Capture::start(process.0.stderr.take().context("no stderr")?);
        Ok(Self { process, stdout, stderr })
    }

    pub fn log(&self) -> String {
        self.stderr.text()
    }

    /// The address that `--listen` has bound.
    pub fn address(&self) -> Result<String> {
        let log = self.log();
        let address = log.lines().find_map(|line| line.split_once("listening on http://"));
        Ok(address.context("the agent is not listening")?.1.to_owned())
    }

    pub fn printed(&self) -> String {
        self.stdout.text()
    }

    pub fn rows(&self) -> Result<Rows> {
        Rows::parse(&self.printed())
    }

    /// Waits until `count` more intervals have been printed.
    pub fn wait_intervals(&self, count: usize) -> Result<()> {
        let wanted = self.rows()?.intervals().len() + count;
        wait_until("more intervals", || Ok(self.rows()?.intervals().len() >= wanted))
    }

    /// The memory that the agent keeps. It is the least of a few readings, since the agent has
    /// megabytes more for the moment in which it loads the sampler of stacks.
    pub fn resident_mib(&self) -> Result<f64> {
        let read_kib = || host::field(format!("/proc/{}/status", self.process.pid()), "VmRSS:");
        let mut least_kib = read_kib()?;
        for _ in 0..2 {
            thread::sleep(Duration::from_millis(100));
            least_kib = least_kib.min(read_kib()?);
        }
        Ok(least_kib / 1024.0)
    }

    pub fn peak_resident_mib(&self) -> Result<f64> {
        Ok(host::field(format!("/proc/{}/status", self.process.pid()), "VmHWM:")? / 1024.0)
    }

    /// The memory of the agent's BPF maps and programs, as the kernel reports it.
    pub fn kernel_mib(&self) -> Result<f64> {
        // By id, since an object can have more than one descriptor.
        let mut bytes_by_id = BTreeMap::new();
        for entry in fs::read_dir(format!("/proc/{}/fdinfo", self.process.pid()))?.flatten() {
            let field = |key| host::field(entry.path(), key).ok().map(|value| value as u64);
            if let Some(bytes) = field("memlock:") {
                bytes_by_id.insert((field("map_id:"), field("prog_id:")), bytes);
            }
        }
        Ok(bytes_by_id.into_values().sum::<u64>() as f64 / BYTES_PER_MIB)
    }

    /// What each open descriptor is, such as `anon_inode:[perf_event]`.
    pub fn descriptors(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.process.pid()))?.flatten();
        let links = entries.flat_map(|entry| fs::read_link(entry.path()));
        Ok(links.map(|link| link.to_string_lossy().into_owned()).collect())
    }

    /// Each value of `key` in the descriptors' `fdinfo`.
    pub fn fdinfo(&self, key: &str) -> Result<Vec<f64>> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.process.pid()))?.flatten();
        Ok(entries.flat_map(|entry| host::field(entry.path(), key)).collect())
    }

    /// How many tracepoints it has a program on. An iterator has a link too, for a moment, but no tracepoint.
    pub fn hooks(&self) -> Result<usize> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.process.pid()))?.flatten();
        let infos = entries.flat_map(|entry| fs::read_to_string(entry.path()));
        Ok(infos.filter(|info| info.contains("tp_name:")).count())
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub fn stop(self) -> Result<Finished> {
        self.process.signal(Signal::TERM)?;
        self.wait()?.succeeded()
    }

    pub fn wait(mut self) -> Result<Finished> {
        let status = wait_for("the agent to exit", || Ok(self.process.0.try_wait()?))?;
        Ok(Finished { status, stdout: self.stdout.finish(), stderr: self.stderr.finish() })
    }
}

impl Finished {
    pub fn succeeded(self) -> Result<Self> {
        ensure!(self.status.success(), "{}\n{}{}", self.status, self.stdout, self.stderr);
        Ok(self)
    }

    /// Expects the exit status `code`, and a single line of log that has all of `words`.
    pub fn refused(&self, code: i32, words: &[&str]) -> Result<()> {
        print!("{}", self.stderr);
        ensure!(self.status.code() == Some(code), "expected status {code}, not {}", self.status);
        ensure!(self.stderr.lines().count() == 1, "expected one line");
        self.said_once(words)
    }

    /// Expects exactly one line of log with all of `words`.
    pub fn said_once(&self, words: &[&str]) -> Result<()> {
        let says = |line: &&str| words.iter().all(|word| line.contains(word));
        let times = self.stderr.lines().filter(says).count();
        ensure!(times == 1, "{times} lines say {words:?} in:\n{}", self.stderr);
        Ok(())
    }

    pub fn rows(&self) -> Result<Rows> {
        Rows::parse(&self.stdout)
    }
}

/// The wait that is blamed on a cause, or on the cgroup with that path.
pub fn blame_s(parts: &[Part], on: &str) -> f64 {
    let blamed = parts.iter().filter(|part| part.cgroup.as_ref().unwrap_or(&part.cause) == on);
    blamed.map(|part| part.seconds).sum()
}

impl Rows {
    pub fn parse(lines: &str) -> Result<Self> {
        let parse = |line| serde_json::from_str(line).with_context(|| format!("parsing {line}"));
        lines.lines().map(parse).collect::<Result<_>>().map(Self)
    }

    pub fn filter(&self, keep: impl Fn(&Row) -> bool) -> Self {
        Self(self.0.iter().filter(|row| keep(row)).cloned().collect())
    }

    /// The rows of the cgroup with this path.
    pub fn of(&self, path: &str) -> Self {
        self.filter(|row| row.cgroup.as_deref() == Some(path))
    }

    pub fn stall_s(&self, resource: &str) -> f64 {
        let stalls = self.0.iter().flat_map(|row| row.stalls.iter().flatten());
        stalls.filter(|stall| stall.resource == resource).map(|stall| stall.seconds).sum()
    }

    pub fn of_kind(&self, kind: &str) -> Self {
        self.filter(|row| row.kind == kind)
    }

    pub fn sum(&self, value: impl Fn(&Row) -> f64) -> f64 {
        self.0.iter().map(value).sum()
    }

    pub fn cpu_s(&self) -> f64 {
        self.sum(|row| row.cpu_s)
    }

    pub fn wait_s(&self) -> f64 {
        self.sum(|row| row.wait_s)
    }

    pub fn blame_s(&self, on: &str) -> f64 {
        self.sum(|row| blame_s(&row.blame, on))
    }

    pub fn count(&self, event: &str) -> f64 {
        self.sum(|row| row.event(event).map_or(0.0, |event| event.count))
    }

    /// The rows of each interval.
    pub fn intervals(&self) -> Vec<&[Row]> {
        self.0.chunk_by(|a, b| a.time == b.time).collect()
    }

    pub fn elapsed_s(&self) -> f64 {
        self.intervals().iter().map(|rows| rows[0].interval_s).sum()
    }
}

impl Row {
    pub fn event(&self, name: &str) -> Option<Count> {
        *self.events.get(name)?
    }
}

/// Collects a stream's whole lines as they come.
struct Capture {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(stream: impl Read + Send + 'static) -> Self {
        let text = Arc::<Mutex<String>>::default();
        let shared = text.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(stream).lines() {
                let line = line.unwrap_or_else(|err| format!("unreadable: {err}"));
                *shared.lock().unwrap() += &(line + "\n");
            }
        });
        Self { text, reader }
    }

    fn text(&self) -> String {
        self.text.lock().unwrap().clone()
    }

    fn finish(self) -> String {
        self.reader.join().unwrap();
        std::mem::take(&mut self.text.lock().unwrap())
    }
}
