//! A real service's throughput, with the agent's programs and without.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::hook::{AgentPrograms, EmptyProgram};
use cgmeter_tests::load::Process;
use cgmeter_tests::{host, wait_for};

use crate::rounds::Rounds;
use crate::switch::start_agent;

/// Turns this short see nearly the same machine, so there are this many for each round asked for.
const TURN: Duration = Duration::from_millis(15);
const MORE_ROUNDS: usize = 15;

/// The contenders. The second turn with nothing attached shows the noise.
const BARE: usize = 0;
const NOTHING: usize = 1;
const EMPTY: usize = 2;
const OURS: usize = 3;

pub fn redis(rounds: usize) -> Result<()> {
    let (servers, clients, dir) = (Cgroup::fresh()?, Cgroup::fresh()?, tempfile::tempdir()?);
    let socket = dir.path().join("socket");
    // Redis is one binary that goes by its name, and Debian's `redis-server` is a link to this.
    let mut server = Command::new("redis-check-rdb");
    server.arg0("redis-server");
    server.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket).stdout(Stdio::null());
    let _server = Process::spawn_in(&servers, server)?;
    let mut redis = wait_for("Redis to listen", || Ok(UnixStream::connect(&socket).ok()))?;
    let mut client = Command::new("redis-benchmark");
    client.args(["-q", "-t", "get", "-n", "2000000000", "-s"]).arg(&socket).stdout(Stdio::null());
    let _client = Process::spawn_in(&clients, client)?;

    let (mut agent, empty) = (AgentPrograms::take_from(start_agent("")?)?, EmptyProgram::load()?);
    let mut turn = || {
        // Attaching may have had to wait for RCU, so every contender gets time to settle.
        thread::sleep(TURN / 5);
        let before = progress(&mut redis)?;
        thread::sleep(TURN);
        let after = progress(&mut redis)?;
        anyhow::Ok([1, 2].map(|at| 1e6 * (after[at] - before[at]) / (after[0] - before[0])))
    };
    let rounds = MORE_ROUNDS * rounds;
    let results = Rounds::play(rounds, OURS + 1, |who| match who {
        OURS => agent.attached(&mut turn),
        EMPTY => empty.attach(c"sched_switch").and_then(|_link| turn()),
        _ => turn(),
    })?;
    let loss = |who: usize| results.median(|round| 100.0 * (1.0 - round[who][0] / round[BARE][0]));
    println!("Redis under redis-benchmark, in two cgroups, {rounds} rounds of {TURN:?}");
    println!("  requests a second: {}", results.median(|round| round[BARE][0]));
    println!("  switches a second: {}", results.median(|round| round[BARE][1]));
    println!("  percent lost to cgmeter: {:.2}; {}", loss(OURS), loss(OURS).against(1.0));
    println!("  percent lost to an empty program: {:.2}", loss(EMPTY));
    println!("  percent lost to nothing, which is the noise: {:.2}", loss(NOTHING));
    Ok(())
}

/// The server's time in microseconds, the requests that it had served then, and the host's switches.
fn progress(redis: &mut UnixStream) -> Result<[f64; 3]> {
    redis.write_all(b"INFO server stats\r\n")?;
    let mut answer = vec![0; 1 << 16];
    let length = redis.read(&mut answer)?;
    let answer = String::from_utf8_lossy(&answer[..length]);
    let value = |key: &str| {
        let value = answer.lines().find_map(|line| line.strip_prefix(key));
        anyhow::Ok(value.with_context(|| format!("Redis did not give {key}"))?.parse()?)
    };
    let switches = host::field("/proc/stat", "ctxt")?;
    Ok([value("server_time_usec:")?, value("total_commands_processed:")?, switches])
}
