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
const LAP: u32 = 1000;

/// Passes a byte around a ring of this process and one in each of `peers`, doing `work`
/// each time round.
///
/// A shared machine's speed changes from moment to moment, so each lap can be followed by
/// a `yardstick` of trips through a pipe with no switch, which no tool slows down.
pub fn run(peers: &[PathBuf], switches: u32, yardstick: u32, work: impl Fn()) -> Result<Pace> {
    let members = peers.len() as u32 + 1;
    let (laps, rounds) = (switches.div_ceil(LAP), LAP.div_ceil(members));
    let ((mut input, mut first), mut byte) = (io::pipe()?, [0]);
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
    let ((mut own_in, mut own_out), mut paces) = (io::pipe()?, Vec::new());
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
    children.into_iter().try_for_each(reap)?;
    let median = |of: fn(&Pace) -> f64| quantile(paces.iter().map(of).collect(), 0.5);
    Ok(Pace { ns: median(|pace| pace.ns), yardsticks: median(|pace| pace.yardsticks) })
}

/// Anything that makes a trip longer than this was not a switch.
const LONGEST_TRIP: Duration = Duration::from_micros(200);

pub fn relay(peer: &Path) -> Result<()> {
    let (_, mut trip) = echo(peer, || ())?;
    for line in io::stdin().lines() {
        let numbers = line?.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let (gap, length) = (Duration::from_micros(numbers[0]), Duration::from_millis(numbers[1]));
        let (began, mut trips, mut switching) = (Instant::now(), 0.0, Duration::ZERO);
        let mut now = began;
        while now < began + length {
            let until = now + gap;
            while now < until {
                now = Instant::now();
            }
            trip.send()?;
            trip.receive()?;
            let sent = std::mem::replace(&mut now, Instant::now());
            (trips, switching) = (trips + 1.0, switching + (now - sent).min(LONGEST_TRIP));
        }
        let switches = 2.0 * trips;
        println!(
            "{} {}",
            switching.as_nanos() as f64 / switches,
            switches / (now - began).as_secs_f64()
        );
    }
    Ok(())
}

pub fn plant_waits(
    peer: &Path,
    waits: u32,
    wait: Duration,
    (cpu, priority): (usize, i32),
    migrate_to: Option<usize>,
) -> Result<()> {
    let (pid, mut trip) = echo(peer, || set_fifo(priority - 1).unwrap())?;
    for _ in 0..waits {
        thread::sleep(Duration::from_millis(50));
        pin(Pid::from_raw(pid), cpu)?;
        (0..1000).try_for_each(|_| trip.send().and_then(|()| trip.receive()))?;
        // By now the peer is asleep.
        thread::sleep(Duration::from_millis(10));
        trip.send()?;
        let until = Instant::now() + wait;
        while Instant::now() < until {}
        migrate_to.map(|cpu| pin(Pid::from_raw(pid), cpu)).transpose()?;
        trip.receive()?;
    }
    Ok(())
}

struct Trip(PipeWriter, PipeReader);

/// Starts a process in the cgroup `peer` that sends every byte back.
fn echo(peer: &Path, prepare: impl FnOnce()) -> Result<(i32, Trip)> {
    let ((mut requests, ask), (answers, mut answer)) = (io::pipe()?, io::pipe()?);
    let pid = fork_into(peer, || {
        prepare();
        while requests.read_exact(&mut [0]).and_then(|()| answer.write_all(&[0])).is_ok() {}
    })?;
    Ok((pid, Trip(ask, answers)))
}

impl Trip {
    fn send(&mut self) -> io::Result<()> {
        self.0.write_all(&[0])
    }

    fn receive(&mut self) -> io::Result<()> {
        self.1.read_exact(&mut [0])
    }
}

/// Takes exactly one page fault.
pub fn fault() {
    let (access, flags) = (libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the page is new, is read only if it was mapped, and is then given back.
    unsafe {
        let page = libc::mmap(null_mut(), 1, access, flags, -1, 0);
        assert_ne!(page, libc::MAP_FAILED);
        page.cast::<u8>().read_volatile();
        libc::munmap(page, 1);
    }
}
