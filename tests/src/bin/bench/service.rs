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

/// The turns are short, so that all the contenders of a round see nearly the same machine.
const TURN: Duration = Duration::from_millis(15);
/// How many of these short rounds are played for each one that was asked for.
const MORE_ROUNDS: usize = 15;

/// The contenders. The second turn with nothing attached shows the noise.
const BARE: usize = 0;
const NOTHING: usize = 1;
const EMPTY: usize = 2;
const OURS: usize = 3;

/// Running totals, at one moment by the server's clock.
struct Progress {
    time_us: f64,
    requests: f64,
    /// The switches of the whole host.
    switches: f64,
}

/// The requests and switches a second during one turn.
struct Rates {
    requests: f64,
    switches: f64,
}

pub fn redis(rounds: usize) -> Result<()> {
    let servers = Cgroup::fresh()?;
    let clients = Cgroup::fresh()?;
    let dir = tempfile::tempdir()?;
    let socket = dir.path().join("socket");
    // Redis is one binary that acts by the name it is run as. Debian's `redis-server` is a link to
    // this file.
    let mut server = Command::new("redis-check-rdb");
    server.arg0("redis-server");
    server.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket).stdout(Stdio::null());
    let _server = Process::spawn_in(&servers, server)?;
    let mut redis = wait_for("Redis to listen", || Ok(UnixStream::connect(&socket).ok()))?;
    let mut client = Command::new("redis-benchmark");
    client.args(["-q", "-t", "get", "-n", "2000000000", "-s"]).arg(&socket).stdout(Stdio::null());
    let _client = Process::spawn_in(&clients, client)?;

    let mut agent = AgentPrograms::take_from(start_agent("")?)?;
    let empty = EmptyProgram::load()?;
    let mut turn = || {
        // Attaching may have had to wait for RCU, so every contender gets time to settle.
        thread::sleep(TURN / 5);
        let before = progress(&mut redis)?;
        thread::sleep(TURN);
        let after = progress(&mut redis)?;
        let seconds = (after.time_us - before.time_us) / 1e6;
        anyhow::Ok(Rates {
            requests: (after.requests - before.requests) / seconds,
            switches: (after.switches - before.switches) / seconds,
        })
    };
    let rounds = MORE_ROUNDS * rounds;
    let results = Rounds::play(rounds, OURS + 1, |who| match who {
        OURS => agent.attached(&mut turn),
        EMPTY => empty.attach(c"sched_switch").and_then(|_link| turn()),
        _ => turn(),
    })?;
    let loss = |who: usize| {
        results.median(|round| 100.0 * (1.0 - round[who].requests / round[BARE].requests))
    };
    println!("Redis under redis-benchmark, in two cgroups, {rounds} rounds of {TURN:?}");
    println!("  requests a second: {}", results.median(|round| round[BARE].requests));
    println!("  switches a second: {}", results.median(|round| round[BARE].switches));
    println!("  percent lost to cgmeter: {:.2}; {}", loss(OURS), loss(OURS).against(1.0));
    println!("  percent lost to an empty program: {:.2}", loss(EMPTY));
    println!("  percent lost to nothing, which is the noise: {:.2}", loss(NOTHING));
    Ok(())
}

fn progress(redis: &mut UnixStream) -> Result<Progress> {
    redis.write_all(b"INFO server stats\r\n")?;
    let mut answer = vec![0; 1 << 16];
    let length = redis.read(&mut answer)?;
    let answer = String::from_utf8_lossy(&answer[..length]);
    let value = |key: &str| {
        let value = answer.lines().find_map(|line| line.strip_prefix(key));
        anyhow::Ok(value.with_context(|| format!("Redis did not give {key}"))?.parse()?)
    };
    let switches = host::field("/proc/stat", "ctxt")?;
    Ok(Progress {
        time_us: value("server_time_usec:")?,
        requests: value("total_commands_processed:")?,
        switches,
    })
}
