//! Processes that do nothing but switch to each other.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cgmeter_tests::load::{Pace, pin, set_fifo};
use cgmeter_tests::quantile;
use rustix::process::Pid;

use crate::{fork_into, reap};

/// Switches in one timed lap. A lap is short, so most escape any interruption.
const LAP_SWITCHES: u32 = 1000;

/// Passes a byte around a ring of this process and one in each of `peers`, doing `work`
/// each time round.
///
/// A shared machine's speed changes from moment to moment, so each lap can be followed by
/// a `yardstick` of trips through a pipe with no switch, which no tool slows down.
pub fn run(peers: &[PathBuf], switches: u32, yardstick: u32, work: impl Fn()) -> Result<Pace> {
    let members = peers.len() as u32 + 1;
    let laps = switches.div_ceil(LAP_SWITCHES);
    let rounds = LAP_SWITCHES.div_ceil(members);
    let (mut input, mut first) = io::pipe()?;
    let mut byte = [0];
    let mut children = Vec::new();
    for peer in peers {
        let (next, mut out) = io::pipe()?;
        children.push(fork_into(peer, || {
            for _ in 0..laps * rounds {
                if input.read_exact(&mut byte).and_then(|()| out.write_all(&byte)).is_err() {
                    return;
                }
            }
        })?);
        input = next;
    }
    let (mut own_in, mut own_out) = io::pipe()?;
    let mut paces = Vec::new();
    for _ in 0..laps {
        let began = Instant::now();
        for _ in 0..rounds {
            work();
            first.write_all(&byte)?;
            input.read_exact(&mut byte)?;
        }
        let lap = began.elapsed();
        for _ in 0..yardstick {
            own_out.write_all(&byte)?;
            own_in.read_exact(&mut byte)?;
        }
        let ns = lap.as_nanos() as f64 / f64::from(rounds * members);
        let yardstick_ns =
            (began.elapsed() - lap).as_nanos().max(1) as f64 / f64::from(yardstick.max(1));
        paces.push(Pace { ns, yardsticks: ns / yardstick_ns });
    }
    for child in children {
        reap(child)?;
    }
    let median = |of: fn(&Pace) -> f64| quantile(paces.iter().map(of).collect(), 0.5);
    Ok(Pace { ns: median(|pace| pace.ns), yardsticks: median(|pace| pace.yardsticks) })
}

/// A trip counts for at most this long. Whatever made it longer was not a switch.
const LONGEST_TRIP: Duration = Duration::from_micros(200);

/// Answers each line `GAP_US MILLISECONDS` of input with the nanoseconds per switch and the
/// switches a second.
pub fn relay(peer: &Path) -> Result<()> {
    let (_, mut echo) = start_echo(peer, || ())?;
    for line in io::stdin().lines() {
        let numbers = line?.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let gap = Duration::from_micros(numbers[0]);
        let length = Duration::from_millis(numbers[1]);
        let began = Instant::now();
        let mut trips = 0.0;
        let mut switching = Duration::ZERO;
        let mut now = began;
        while now < began + length {
            let until = now + gap;
            while now < until {
                now = Instant::now();
            }
            echo.send()?;
            echo.receive()?;
            let sent = std::mem::replace(&mut now, Instant::now());
            trips += 1.0;
            switching += (now - sent).min(LONGEST_TRIP);
        }
        let switches = 2.0 * trips;
        let switch_ns = switching.as_nanos() as f64 / switches;
        let per_second = switches / (now - began).as_secs_f64();
        println!("{switch_ns} {per_second}");
    }
    Ok(())
}

/// Makes a peer wait for `wait`, `waits` times, with many brief waits in between. This process must
/// be on `cpu`, as `SCHED_FIFO` with `priority`.
pub fn plant_waits(
    peer: &Path,
    waits: u32,
    wait: Duration,
    cpu: usize,
    priority: i32,
    migrate_to: Option<usize>,
) -> Result<()> {
    let (pid, mut echo) = start_echo(peer, || set_fifo(priority - 1).unwrap())?;
    for _ in 0..waits {
        thread::sleep(Duration::from_millis(50));
        pin(Pid::from_raw(pid), cpu)?;
        for _ in 0..1000 {
            echo.send()?;
            echo.receive()?;
        }
        // This lets the peer go to sleep, so that the next byte wakes it.
        thread::sleep(Duration::from_millis(10));
        echo.send()?;
        let until = Instant::now() + wait;
        while Instant::now() < until {}
        if let Some(other_cpu) = migrate_to {
            pin(Pid::from_raw(pid), other_cpu)?;
        }
        echo.receive()?;
    }
    Ok(())
}

/// Our ends of the pipes to a process that sends every byte back.
struct Echo {
    requests: PipeWriter,
    answers: PipeReader,
}

/// Starts a process in the cgroup `peer` that sends every byte back.
fn start_echo(peer: &Path, prepare: impl FnOnce()) -> Result<(i32, Echo)> {
    let (mut peer_input, requests) = io::pipe()?;
    let (answers, mut peer_output) = io::pipe()?;
    let pid = fork_into(peer, || {
        prepare();
        while peer_input.read_exact(&mut [0]).and_then(|()| peer_output.write_all(&[0])).is_ok() {}
    })?;
    Ok((pid, Echo { requests, answers }))
}

impl Echo {
    fn send(&mut self) -> io::Result<()> {
        self.requests.write_all(&[0])
    }

    fn receive(&mut self) -> io::Result<()> {
        self.answers.read_exact(&mut [0])
    }
}

/// Takes exactly one page fault.
pub fn fault() {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the page is new, is read only if it was mapped, and is then given back.
    unsafe {
        let page = libc::mmap(null_mut(), 1, libc::PROT_READ, flags, -1, 0);
        assert_ne!(page, libc::MAP_FAILED);
        page.cast::<u8>().read_volatile();
        libc::munmap(page, 1);
    }
}
