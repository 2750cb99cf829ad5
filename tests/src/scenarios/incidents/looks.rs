//! What an agent with the default settings sees of waits that are interruptible sleep, which start
//! no stall.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use super::{Redis, agent, shell};
use crate::agent::{Agent, Finished, output};
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::{binary, wait_until};

/// Two cgroups with a process at each end of a connection.
struct Pair {
    _processes: [Process; 2],
    caller: Cgroup,
    server: Cgroup,
}

/// Only the wait for the lock calls for the look. The sockets are in a network namespace that is not
/// the agent's.
pub fn a_brief_look_sees_locks_and_callers() -> Result<()> {
    let top = Cgroup::fresh()?;
    let dir = tempfile::tempdir()?;
    let [v4, v6] = in_new_network(|| Ok([tcp("127.0.0.1:0")?, tcp("[::1]:0")?]))?;
    let listener = UnixListener::bind(dir.path().join("socket"))?;
    let unix = [UnixStream::connect(dir.path().join("socket"))?, listener.accept()?.0];
    let connections = [
        Pair::taking_turns(&top, "v4", v4)?,
        Pair::taking_turns(&top, "v6", v6)?,
        Pair::taking_turns(&top, "unix", unix.map(OwnedFd::from))?,
    ];
    let pipe = Pair::with_a_slow_reader(&top)?;

    let waiter = top.child("waiter")?;
    let lock = dir.path().join("lock");
    let held = File::create(&lock)?;
    held.lock()?;
    let flock = Process::load(&waiter, &format!("lock {}", lock.display()))?;
    let pid = format!(" {} ", flock.pid());
    wait_until("the lock to be waited for", || {
        Ok(fs::read_to_string("/proc/locks")?.contains(&pid))
    })?;

    let flags = format!("--interval 10s --include {}", top.path);
    let running = Agent::start(&mut agent(&format!("stat --format json {flags}")))?;
    wait_until("a closer look", || is_looking(&running))?;
    wait_until("its end", || Ok(!is_looking(&running)?))?;
    let Finished { stdout: printed, stderr, .. } = running.stop()?;
    print!("{stderr}");

    let blocked = &rows_of(&waiter, &printed)?[0]["sleeps"];
    ensure!((0.95..=1.05).contains(&share_of_look(&blocked["blocked_s"], blocked)?), "{blocked}");
    for Pair { caller, server, .. } in &connections {
        expect_waker(&rows_of(caller, &printed)?[0], server, true)?;
        expect_waker(&rows_of(server, &printed)?[0], caller, false)?;
    }
    expect_waker(&rows_of(&pipe.caller, &printed)?[0], &pipe.server, true)?;
    Ok(())
}

/// The server answers in a burst once in each period of its quota.
pub fn each_interval_sees_a_throttled_server() -> Result<()> {
    let server = Cgroup::controlled("cpu")?;
    let client = Cgroup::fresh()?;
    let _redis = Redis::start(&server, &client, None)?;
    server.limit_cpu(3_000)?;
    for row in default_intervals(&client, &[&client, &server])? {
        let share = expect_waker(&row, &server, true)?;
        // The sleep in which the look ends is not seen, and can be a fifth of it. The client's own timer
        // ends two more, 250 ms apart, which can take another three tenths.
        ensure!(share > 0.45, "{}", row["sleeps"]);
    }
    Ok(())
}

pub fn each_interval_sees_asynchronous_reads() -> Result<()> {
    let reader = Cgroup::controlled("io")?;
    let _fio = super::disk::read_asynchronously_at_a_limit(&reader)?;
    for row in default_intervals(&reader, &[&reader])? {
        let stalls = row["stalls"].as_array().context("no stalls")?;
        let on_disk = stalls.iter().filter(|stall| stall["resource"] == "disk");
        let stalled_s: f64 = on_disk.filter_map(|stall| stall["seconds"].as_f64()).sum();
        println!("stalled for {stalled_s:.1} s of {} s: {}", row["interval_s"], row["stalls"]);
        // It waits nearly all the time. Of a brief look's few samples, one or two can find it awake.
        ensure!((5.0..=10.5).contains(&stalled_s), "{row}");
    }
    Ok(())
}

/// Whether the kernel lists the hook on wakeups among the agent's links.
pub(super) fn is_looking(agent: &Agent) -> Result<bool> {
    let entries = fs::read_dir(format!("/proc/{}/fdinfo", agent.process.pid()))?.flatten();
    let mut infos = entries.flat_map(|entry| fs::read_to_string(entry.path()));
    Ok(infos.any(|info| info.contains("sched_waking")))
}

/// The rows of `subject` for two intervals of the agent's default length.
fn default_intervals(subject: &Cgroup, included: &[&Cgroup]) -> Result<Vec<Value>> {
    let mut stat = agent("stat --format json --interval 10s --duration 20s");
    stat.args(included.iter().flat_map(|cgroup| ["--include", &cgroup.path]));
    let rows = rows_of(subject, &output(&mut stat)?.succeeded()?.stdout)?;
    ensure!(rows.len() == 2, "{rows:?}");
    Ok(rows)
}

fn rows_of(cgroup: &Cgroup, printed: &str) -> Result<Vec<Value>> {
    let mut rows = printed.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    rows.retain(|row| row["cgroup"] == *cgroup.path);
    ensure!(!rows.is_empty(), "no row of {} in {printed}", cgroup.path);
    Ok(rows)
}

/// Returns the share of the look for which the row's one thread slept until `waker` woke it.
fn expect_waker(row: &Value, waker: &Cgroup, is_called: bool) -> Result<f64> {
    let sleeps = &row["sleeps"];
    println!("{}: {sleeps}", row["name"]);
    let mut wakers = sleeps["wakers"].as_array().into_iter().flatten();
    let found =
        wakers.find(|found| found["cgroup"] == *waker.path).context("the waker is missing")?;
    ensure!(found["is_called"] == is_called, "the call goes the wrong way, or is missing");
    ensure!(sleeps["woken_s"].as_f64() >= found["seconds"].as_f64(), "a part exceeds the whole");
    let share = share_of_look(&found["seconds"], sleeps)?;
    ensure!(share <= 1.05, "it slept for longer than the look lasted");
    Ok(share)
}

fn share_of_look(seconds: &Value, sleeps: &Value) -> Result<f64> {
    let both = seconds.as_f64().zip(sleeps["looked_s"].as_f64());
    both.map(|(part_s, looked_s)| part_s / looked_s).context("there was no look")
}

impl Pair {
    /// Each sleeps for half of the time until the other wakes it.
    fn taking_turns(top: &Cgroup, name: &str, [opened, accepted]: [OwnedFd; 2]) -> Result<Self> {
        let on = |socket: OwnedFd, args: &[&str]| {
            let mut command = Command::new(binary("load"));
            command.args(args).stdin(socket.try_clone()?).stdout(socket);
            anyhow::Ok(command)
        };
        Self::start(top, name, on(opened, &["reply"])?, on(accepted, &["reply", "--second"])?)
    }

    fn with_a_slow_reader(top: &Cgroup) -> Result<Self> {
        let (read_end, write_end) = std::io::pipe()?;
        let mut writer = Command::new("cat");
        let mut reader = Command::new(binary("load"));
        writer.arg("/dev/zero").stdout(write_end);
        reader.arg("reply").stdin(read_end).stdout(Stdio::null());
        Self::start(top, "pipe", writer, reader)
    }

    fn start(top: &Cgroup, name: &str, calling: Command, serving: Command) -> Result<Self> {
        let caller = top.child(format!("{name}-caller"))?;
        let server = top.child(format!("{name}-server"))?;
        let _processes =
            [Process::spawn_in(&caller, calling)?, Process::spawn_in(&server, serving)?];
        Ok(Self { _processes, caller, server })
    }
}

/// The opened and the accepted end of a connection. Its listener is closed, so nothing but the ends
/// themselves can pair them.
fn tcp(address: &str) -> Result<[OwnedFd; 2]> {
    let listener = TcpListener::bind(address)?;
    Ok([TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0].map(OwnedFd::from))
}

/// Runs `work` on a thread with a network namespace of its own, which lasts as long as its sockets.
fn in_new_network<T: Send + 'static>(work: fn() -> Result<T>) -> Result<T> {
    let thread = thread::spawn(move || {
        // SAFETY: it changes only this thread's network namespace.
        ensure!(unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0, std::io::Error::last_os_error());
        shell("ip link set lo up")?;
        work()
    });
    thread.join().map_err(|_| anyhow!("the thread panicked"))?
}
