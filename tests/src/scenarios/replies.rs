//! Who waits for whom, against what the callers measure for themselves.

use std::io::{BufRead, BufReader};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::thread::CapabilitySet;
use rustix::time::{ClockId, clock_getres};
use serde_json::Value;

use crate::agent::{Agent, PublicCopy, Rows};
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::{binary, close, host, wait_until};

/// The README's bound.
const TOLERANCE_PERCENT: f64 = 15.0;

/// A server in a cgroup of its own, and a cgroup for its callers.
struct Service {
    address: String,
    process: Process,
    server: Cgroup,
    callers: Cgroup,
}

impl Service {
    /// `args` follow the address in `load answer`.
    fn start(top: &Cgroup, name: &str, address: &str, args: &str) -> Result<Self> {
        let server = top.child(name)?;
        let mut process = Process::load(&server, &format!("answer {address} {args}"))?;
        let output = BufReader::new(process.0.stdout.take().context("no output")?);
        let address = output.lines().next().context("the server did not start")??;
        Ok(Self { address, process, server, callers: top.child(format!("{name}-callers"))? })
    }

    fn ask(&self, args: &str) -> Result<Process> {
        Process::load(&self.callers, &format!("ask {} {args}", self.address))
    }
}

/// Every caller of a closed loop is always waiting, so a few samples are enough.
pub fn time_owed_agrees_with_the_callers() -> Result<()> {
    check_time_owed(3, 200, &[("closed", 16, "")])
}

/// In the open loop half of the callers wait at a time. Chance then moves the mean of an emulator's six
/// samples by 5%, and that of a real CPU's by 2%.
pub fn time_owed_agrees_over_thirty_seconds() -> Result<()> {
    check_time_owed(30, 20, &[("closed", 16, ""), ("open", 64, " --every-ms 40")])
}

/// Each loop has a name, its callers and their options. The callers begin before
/// the agent and end after it, so what is compared is how many wait at a time.
fn check_time_owed(seconds: u32, reply_ms: u32, loops: &[(&str, u32, &str)]) -> Result<()> {
    let top = Cgroup::fresh()?;
    let callers_s = seconds + if host::require_guest().is_ok() { 40 } else { 4 };
    println!("a jiffy is {} ms", clock_getres(ClockId::MonotonicCoarse).tv_nsec as f64 / 1e6);
    let mut running = Vec::new();
    for (name, callers, options) in loops {
        let service = Service::start(&top, name, "127.0.0.1:0", &reply_ms.to_string())?;
        let process = service.ask(&format!("{callers} {callers_s}{options}"))?;
        service.server.wait_for_cpu(0.002)?;
        running.push((name, process, service));
    }
    let rows = Agent::stat(&format!("--duration {seconds}s"))?.wait()?.succeeded()?.rows()?;
    for (name, callers, service) in running {
        let measured = callers.finish()?.parse::<f64>()? / f64::from(callers_s);
        let owed = sum(&rows, &service.server, "owed_s") / rows.elapsed_s();
        close(&format!("replies owed in the {name} loop"), owed, measured, TOLERANCE_PERCENT)?;
        let awaited = awaited_s(&rows, &service.callers, &service.server) / rows.elapsed_s();
        close(
            &format!("replies awaited in the {name} loop"),
            awaited,
            measured,
            TOLERANCE_PERCENT,
        )?;
    }
    Ok(())
}

/// The agent has only the two capabilities of its systemd unit.
pub fn each_kind_of_wait_names_its_peer() -> Result<()> {
    let top = Cgroup::fresh()?;
    let dir = tempfile::tempdir()?;
    let path = dir.path().join("socket").display().to_string();
    let kinds = [("ipv4", "127.0.0.1:0"), ("ipv6", "[::1]:0"), ("unix", &path)];
    let start =
        |(name, address): &(&str, &str)| Service::start(&top, name, address, "300 --in-turn");
    let services = kinds.iter().map(start).collect::<Result<Vec<_>>>()?;
    let _callers =
        services.iter().map(|service| service.ask("4 600")).collect::<Result<Vec<_>>>()?;

    let [writer, reader] = [top.child("writer")?, top.child("reader")?];
    let (read_end, write_end) = std::io::pipe()?;
    let mut write = Command::new(binary("load"));
    write.args(["calls", "/dev/null", "print"]).stdout(write_end);
    let mut never_read = Command::new("sleep");
    never_read.arg("600").stdin(read_end);
    let _pipe = [Process::spawn_in(&writer, write)?, Process::spawn_in(&reader, never_read)?];

    let copy = PublicCopy::new()?;
    let capabilities = CapabilitySet::BPF | CapabilitySet::PERFMON;
    let agent =
        Agent::start(&mut copy.as_nobody("stat --format json --interval 1s", capabilities))?;
    let mut pairs = Vec::from_iter(services.iter().map(|of| (&of.callers, &of.server, 4.0)));
    pairs.push((&writer, &reader, 1.0));
    for (caller, server, waiting) in pairs {
        wait_for_all(&agent, caller, server, waiting)?;
    }
    let rows = agent.stop()?.rows()?;
    for Service { server, callers, .. } in &services {
        ensure!(sum(&rows, callers, "owed_s") == 0.0 && sum(&rows, server, "waited_s") == 0.0);
        let [in_futex, in_nanosleep] = ["futex", "nanosleep"].map(|call| {
            let threads = entries(&rows, server, "threads");
            let there =
                threads.filter(|threads| threads["name"] == "worker-*" && threads["call"] == call);
            there.filter_map(|threads| threads["seconds"].as_f64()).sum::<f64>()
        });
        // One has the mutex, and three wait for it.
        ensure!(
            in_futex > in_nanosleep && in_nanosleep > 0.0,
            "{in_futex} s in futex, {in_nanosleep} s in nanosleep"
        );
    }
    Ok(())
}

/// Go listens with MPTCP by default. Most of its callers speak plain TCP, to which it falls back.
pub fn mptcp_is_read_from_its_first_subflow() -> Result<()> {
    let top = Cgroup::fresh()?;
    let agent = Agent::stat("--interval 1s")?;
    for (name, prefix) in [("fallback", ""), ("mptcp", "mptcp:")] {
        let mut service = Service::start(&top, name, "mptcp:127.0.0.1:0", "300")?;
        service.address.insert_str(0, prefix);
        let _callers = service.ask("4 600")?;
        wait_for_all(&agent, &service.callers, &service.server, 4.0)?;
    }
    Ok(())
}

/// Checks that callers and their server are named in the hierarchy of `top`.
pub(super) fn check_waits_below(top: &Cgroup) -> Result<()> {
    let service = Service::start(top, "server", "127.0.0.1:0", "300")?;
    let _callers = service.ask("4 600")?;
    wait_for_all(&Agent::stat("--interval 1s")?, &service.callers, &service.server, 4.0)
}

/// Waits for an interval in which both ends show that so many callers waited all the time.
fn wait_for_all(agent: &Agent, caller: &Cgroup, server: &Cgroup, waiting: f64) -> Result<()> {
    wait_until(&format!("{waiting} callers of {}", server.path), || {
        Ok(agent.rows()?.intervals().into_iter().any(|interval| {
            let rows = Rows(interval.to_vec());
            let is_all = |seconds: f64| (seconds / interval[0].interval_s - waiting).abs() < 0.01;
            is_all(sum(&rows, server, "owed_s")) && is_all(awaited_s(&rows, caller, server))
        }))
    })
}

/// The answer to a keepalive looks like the acknowledgement of a request.
pub fn keepalives_are_no_requests() -> Result<()> {
    let top = Cgroup::fresh()?;
    let service = Service::start(&top, "server", "127.0.0.1:0", "0")?;
    let _idle =
        Process::load(&service.callers, &format!("linger {} 20", service.address))?.ready()?;
    sleep(Duration::from_millis(1200));
    let agent = Agent::stat("--interval 1s")?;
    agent.wait_intervals(2)?;
    let rows = agent.stop()?.rows()?;
    ensure!(rows.0.iter().any(|row| row.replies.is_object()), "sockets were not sampled");
    for cgroup in [&service.server, &service.callers] {
        let rows = rows.of(&cgroup.path);
        ensure!(rows.0.is_empty(), "an idle workload has a row: {:?}", rows.0[0].replies);
    }
    Ok(())
}

/// Nor does that answer hide a request. The server answers in the jiffy of each request until it is stopped.
pub fn a_hung_call_outlasts_its_keepalives() -> Result<()> {
    let top = Cgroup::fresh()?;
    let service = Service::start(&top, "server", "127.0.0.1:0", "0")?;
    let _callers = service.ask("1 600")?;
    service.callers.wait_for_cpu(0.05)?;
    service.process.freeze()?;
    sleep(Duration::from_millis(1200));
    let agent = Agent::stat("--interval 1s")?;
    agent.wait_intervals(1)?;
    let rows = agent.stop()?.rows()?;
    close("the wait", awaited_s(&rows, &service.callers, &service.server), rows.elapsed_s(), 1.0)
}

fn sum(rows: &Rows, cgroup: &Cgroup, member: &str) -> f64 {
    rows.of(&cgroup.path).sum(|row| row.replies[member].as_f64().unwrap_or(0.0))
}

fn awaited_s(rows: &Rows, caller: &Cgroup, server: &Cgroup) -> f64 {
    let of_server = entries(rows, caller, "awaited").filter(|peer| peer["cgroup"] == *server.path);
    of_server.filter_map(|peer| peer["seconds"].as_f64()).sum()
}

fn entries<'a>(
    rows: &'a Rows,
    cgroup: &'a Cgroup,
    list: &'a str,
) -> impl Iterator<Item = &'a Value> {
    let own = rows.0.iter().filter(|row| row.cgroup.as_ref() == Some(&cgroup.path));
    own.filter_map(move |row| row.replies[list].as_array()).flatten()
}
