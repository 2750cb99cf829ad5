//! Incidents whose cause is planted, and what `why` makes of them with its default settings. Each
//! begins with its baseline, which must get no culprit.

mod cpu;
mod disk;
mod interrupts;
mod looks;
mod memory;
mod past;
mod sleeps;
mod unseen;

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use rustix::thread::CapabilitySet;
use serde_json::Value;

pub use self::cpu::*;
pub use self::disk::*;
pub use self::interrupts::*;
pub use self::looks::*;
pub use self::memory::*;
pub use self::past::*;
pub use self::sleeps::*;
pub use self::unseen::*;
use crate::agent::{as_nobody, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::load::{Process, pin};
use crate::why::without_steal;
use crate::{host, wait_until};

/// One object of `why --format json`.
struct Answer(Value);

/// The scenarios after this one find the memory and I/O controllers on cgroup v1.
pub fn with_v1_controllers() -> Result<()> {
    host::require_guest()?;
    shell("for c in memory blkio; do mkdir /tmp/$c && mount -t cgroup -o $c none /tmp/$c; done")
}

/// `cgmeter ARGS` with the default budget, even in a guest. There it has only the two capabilities of the
/// systemd unit. On the host it stays root, as another user may be unable to reach the binary.
fn agent(args: &str) -> Command {
    let mut command = cgmeter(args);
    command.env_clear();
    match host::require_guest() {
        Ok(()) => as_nobody(command, CapabilitySet::BPF | CapabilitySet::PERFMON),
        Err(_) => command,
    }
}

fn why(subject: &Cgroup) -> Result<Answer> {
    ask(&format!("{} --duration 2500ms", subject.path))
}

/// Runs `why ARGS`.
fn ask(args: &str) -> Result<Answer> {
    let answer = without_steal(|| {
        let json = output(&mut agent(&format!("why {args} --format json")))?.succeeded()?.stdout;
        Ok(Answer::parse(&json)?.0)
    })?;
    Ok(Answer(answer))
}

/// The subject may be stalled, but by nobody else and at no limit.
fn expect_no_culprit(subject: &Cgroup) -> Result<Answer> {
    let answer = ask(&format!("{} --duration 1500ms", subject.path))?;
    answer.require("no culprit", answer.0["culprit"].is_null())?;
    answer.require("no limit", answer.0["evidence"]["limits"][0].is_null())?;
    Ok(answer)
}

impl Answer {
    fn parse(json: &str) -> Result<Self> {
        let answer = Self(serde_json::from_str(json)?);
        println!("{} Next: {}", answer.text("/summary"), answer.text("/next_step"));
        for stall in answer.0["stalls"].as_array().into_iter().flatten() {
            ensure!(stall["seconds"].as_f64() > Some(0.0), "an empty part in {}", answer.0);
        }
        Ok(answer)
    }

    /// Expects this verdict and this culprit, or none.
    fn is(self, verdict: &str, culprit: Option<&Cgroup>) -> Result<Self> {
        self.require(verdict, self.0["verdict"] == verdict)?;
        let culprit = culprit.map_or("", |cgroup| &cgroup.path);
        self.require(&format!("the culprit `{culprit}`"), self.text("/culprit/cgroup") == culprit)?;
        Ok(self)
    }

    /// Expects that the limit is on `cgroup`, in one of these files, and that the next step names it.
    fn has_limit(self, cgroup: &Cgroup, files: &[&str], amount: f64) -> Result<Self> {
        let limit = &self.0["evidence"]["limits"][0];
        let file = self.text("/evidence/limits/0/file");
        self.require(
            "its limit",
            limit["cgroup"] == *cgroup.path && limit["amount"] == amount && files.contains(&file),
        )?;
        self.says("/next_step", &format!("{file} of {}", cgroup.path))?;
        Ok(self)
    }

    fn says(&self, pointer: &str, words: &str) -> Result<()> {
        self.require(&format!("`{words}` in {pointer}"), self.text(pointer).contains(words))
    }

    fn text(&self, pointer: &str) -> &str {
        self.0.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn require(&self, what: &str, holds: bool) -> Result<()> {
        ensure!(holds, "expected {what} in {}", self.0);
        Ok(())
    }
}

/// A real Redis on the last CPU, and one client on the first that never pauses.
struct Redis {
    _client: Process,
    server: Process,
}

impl Redis {
    /// With `data`, it syncs each write to a file there.
    fn start(cgroup: &Cgroup, client: &Cgroup, data: Option<&Path>) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        // Debian's `redis-tools` has the server under another name, and starts no daemon.
        let mut server = program(
            &format!("redis-check-rdb --bind 127.0.0.1 --port {port}"),
            Some(host::last_cpu()?),
        );
        server.arg0("redis-server").args(["--save", ""]);
        if let Some(data) = data {
            server.args("--appendonly yes --appendfsync always --dir".split(' ')).arg(data);
        }
        let server = Process::spawn_in(cgroup, server)?;
        wait_until("Redis", || Ok(TcpStream::connect(("127.0.0.1", port)).is_ok()))?;
        let requests =
            program(&format!("redis-benchmark -p {port} -c 1 -n 2000000000 -t set -q"), Some(0));
        let _client = Process::spawn_in(client, requests)?;
        client.wait_for_cpu(if host::require_guest().is_ok() { 0.5 } else { 0.05 })?;
        Ok(Self { _client, server })
    }
}

/// A command line whose program is in `/usr/bin`, pinned to `cpu` if there is one.
fn program(line: &str, cpu: Option<usize>) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(Path::new("/usr/bin").join(words.next().unwrap_or_default()));
    command.args(words).stdout(Stdio::null());
    // SAFETY: the closure makes one system call and does not allocate.
    unsafe { command.pre_exec(move || cpu.map_or(Ok(()), |cpu| pin(None, cpu))) };
    command
}

/// Starts a load, and returns once it has run.
fn run(cgroup: &Cgroup, args: &str) -> Result<Process> {
    let before_s = cgroup.cpu_s()?;
    let load = Process::load(cgroup, args)?;
    cgroup.wait_for_cpu(before_s + 0.05)?;
    Ok(load)
}

pub(super) fn shell(script: &str) -> Result<()> {
    ensure!(Command::new("sh").args(["-c", script]).status()?.success(), "`{script}` failed");
    Ok(())
}
