//! Measures the space and CPU time that a recording takes, and how fast it is read.

use std::fs;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use cgmeter_model::{Interval, Period, WallClock};
use cgmeter_store::{Archive, BlockEncoder, FileWriter, Location};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::Process;
use cgmeter_tests::receiver::{Protocol, Receiver};
use cgmeter_tests::{host, wait_until};

use crate::EVENTS;
use crate::footprint::{count_exports, crowd};
use crate::rounds::Rounds;

/// A whole group is measured, since repeats within one would compress to nothing.
const INTERVALS: u64 = 60;
const INTERVAL_NS: u64 = 10_000_000_000;
const INTERVALS_PER_DAY: u64 = 8640;
/// The ten days are split into this many files, each of half a day.
const PARTS: u64 = 20;
const MIB: f64 = 1_048_576.0;

/// The most times to run each question.
const MOST_ROUNDS: usize = 5;

pub fn size_and_speed(rounds: usize, atop: &Path) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let real = dir.path().join("real");
    let long = dir.path().join("long");
    let atop_bytes = record_beside_atop(&real, atop, &dir.path().join("atop"))?;
    repeat_for_ten_days(&real, &long)?;
    let own_bytes = bytes_in(&long)? / (10 * INTERVALS_PER_DAY) as f64;
    for (name, each) in [("cgmeter", own_bytes), ("atop", atop_bytes)] {
        let week_mib = each * (7 * INTERVALS_PER_DAY) as f64 / MIB;
        println!("  {name}: {each:.0} bytes an interval, {week_mib:.0} MiB a week");
    }
    println!(
        "`why` in those intervals, repeated for ten days ({:.0} MiB), from the page cache",
        bytes_in(&long)? / MIB
    );
    for question in ["busy-7 --at 5d", "busy-7 --since 24h", "busy-7 --since 240h", "--since 24h"] {
        let mut peak_mib = 0.0_f64;
        let results = Rounds::play(rounds.min(MOST_ROUNDS), 1, |_| {
            let (seconds, mib) =
                run(cgmeter(&format!("why {question} --from {}", long.display())))?;
            peak_mib = peak_mib.max(mib);
            Ok(seconds)
        })?;
        println!(
            "  why {question}: {:.2} s, at most {peak_mib:.0} MiB resident",
            results.median(|round| round[0])
        );
    }
    Ok(())
}

pub fn cost() -> Result<()> {
    let dir = tempfile::tempdir()?;
    for flags in ["", "--listen 127.0.0.1:0"] {
        cost_to_the_agent(flags, dir.path())?;
    }
    Ok(())
}

/// Records 100 workloads with cgmeter and with atop. Each wakes some 90 times a second, and
/// together they want about all the CPUs of a small host. Returns atop's bytes for an interval.
fn record_beside_atop(folder: &Path, atop: &Path, log: &Path) -> Result<f64> {
    let top = Cgroup::fresh()?;
    let mut loads = Vec::new();
    for number in 0..100 {
        let cgroup = top.child(format!("busy-{number}"))?;
        let args = format!(
            "spin --burn-us {} --sleep-us {}",
            fastrand::u32(50..300),
            fastrand::u32(5000..15_000)
        );
        loads.push((Process::load(&cgroup, &args)?, cgroup));
    }
    // An empty ATOPACCT keeps atop from turning process accounting on. Its first sample covers the
    // time since boot, so the sizes are compared only after that.
    let _atop =
        Process::spawn(Command::new(atop).env("ATOPACCT", "").arg("-w").arg(log).arg("10"))?;
    let events = format!("{EVENTS},task-clock,cs");
    let agent =
        Agent::start(&mut cgmeter(&format!("run -e {events} --record {}", folder.display())))?;
    let atop_bytes_after = |seconds| {
        std::thread::sleep(Duration::from_secs(seconds));
        anyhow::Ok(log.metadata()?.len() as f64)
    };
    let first = atop_bytes_after(15)?;
    let last = atop_bytes_after(10 * INTERVALS)?;
    agent.stop()?;
    println!(
        "100 busy workloads at 10 s, with four events, on a host of {} threads",
        host::count_threads()?
    );
    Ok((last - first) / INTERVALS as f64)
}

/// Runs two agents, one of which records. They see the same load at the same time, so changes in
/// the machine's speed cancel out.
fn cost_to_the_agent(flags: &str, dir: &Path) -> Result<()> {
    const MEASURED_INTERVALS: usize = 9;
    let top = Cgroup::fresh()?;
    let _crowd = crowd(&top, 1000, 2000)?;
    let mut agents = Vec::new();
    for record in [String::new(), format!("--record {}/cost", dir.display())] {
        let receiver = Receiver::start(Protocol::Http)?;
        let args = format!("run -e {EVENTS} {} {flags} {record}", receiver.flags());
        agents.push((Agent::start(&mut cgmeter(&args))?, receiver));
        // Their intervals must not end together.
        std::thread::sleep(Duration::from_secs(3));
    }
    let (plain, _) = &agents[0];
    let (recorder, recorder_receiver) = &agents[1];
    let used_ms = |exports| {
        wait_until("an export", || Ok(count_exports(recorder_receiver) >= exports))?;
        std::thread::sleep(Duration::from_secs(1));
        anyhow::Ok([1e3 * plain.process.cpu_s()?, 1e3 * recorder.process.cpu_s()?])
    };
    let first = used_ms(1)?;
    let last = used_ms(1 + MEASURED_INTERVALS)?;
    let [without, with] =
        [0, 1].map(|index| (last[index] - first[index]) / MEASURED_INTERVALS as f64);
    let more_mib = recorder.resident_mib()? - plain.resident_mib()?;
    println!(
        "1,000 workloads over OTLP {flags}: {without:.1} ms of CPU an interval, and with --record {with:.1} ({:+.0}%) and {more_mib:+.1} MiB",
        100.0 * (with / without - 1.0)
    );
    Ok(())
}

/// Writes a recording of ten days that ends now, by repeating a real one's intervals with other times.
fn repeat_for_ten_days(real: &Path, folder: &Path) -> Result<()> {
    let mut intervals = intervals_in(real)?;
    ensure!(intervals.len() as u64 > INTERVALS, "only {} were recorded", intervals.len());
    // The first has the start of the load.
    let group = &mut intervals[1..=INTERVALS as usize];
    let mut end_unix_ns = SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos() as u64
        - 10 * INTERVALS_PER_DAY * INTERVAL_NS;
    let mut encoder = BlockEncoder::default();
    fs::create_dir(folder)?;
    for part in 1..=PARTS {
        let path = folder.join(format!("part-{part:06}.cgmeter"));
        fs::write(&path, "")?;
        let mut file = FileWriter::open(&path)?;
        for _ in 0..10 * INTERVALS_PER_DAY / PARTS / INTERVALS {
            let mut blocks = Vec::new();
            for interval in &mut *group {
                end_unix_ns += INTERVAL_NS;
                interval.clock = WallClock::new(interval.span.end_mono_ns, end_unix_ns);
                blocks.push(encoder.encode(interval));
            }
            file.append(&blocks)?;
        }
    }
    Ok(())
}

fn intervals_in(folder: &Path) -> Result<Vec<Interval>> {
    let mut intervals = Vec::new();
    let keep = |interval| {
        intervals.push(interval);
        Ok(ControlFlow::Continue(()))
    };
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        Archive::open(&Location::Path(folder.to_owned())).await?.read(Period::ALL, keep).await
    })?;
    Ok(intervals)
}

/// Runs a command, and returns its seconds and its peak resident MiB, as last seen before it ended.
fn run(mut command: Command) -> Result<(f64, f64)> {
    let began = Instant::now();
    let mut peak_kib = 0.0;
    let mut process = Process::spawn(command.stdout(Stdio::piped()))?;
    while process.0.try_wait()?.is_none() {
        peak_kib =
            host::field(format!("/proc/{}/status", process.pid()), "VmHWM:").unwrap_or(peak_kib);
        std::thread::sleep(Duration::from_millis(2));
    }
    let seconds = began.elapsed().as_secs_f64();
    let mut answer = String::new();
    process.0.stdout.take().context("no output")?.read_to_string(&mut answer)?;
    ensure!(process.0.wait()?.success() && !answer.contains("damaged"), "{answer}");
    Ok((seconds, peak_kib / 1024.0))
}

fn bytes_in(folder: &Path) -> Result<f64> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.metadata()?.len() as f64)).sum()
}
