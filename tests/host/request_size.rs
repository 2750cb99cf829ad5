//! Receivers that limit the size of a request.

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::load::burn;
use cgmeter_tests::receiver::{Mood, Protocol, Receiver};

use crate::host::churn::{check_cpu, churn};

const CPU_TIME: &str = "cgmeter.cpu.time";

/// How many brief workloads [`deliver`] makes.
const WORKLOADS: usize = 200;

/// Exports brief workloads, which must all arrive. Returns how many requests were too large.
fn deliver(receiver: &Receiver, flags: &str) -> Result<usize> {
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let flags = format!("run -e cs --interval 300ms {flags} {}", receiver.flags());
    let agent = Agent::start(&mut cgmeter(&flags))?;
    churn(&top, WORKLOADS, 1000)?;
    agent.stop()?;

    let state = receiver.state();
    let refused = state.requests.iter().filter(|request| request.is_too_large).count();
    println!("{flags}: {refused} of {} requests were too large", state.requests.len());
    ensure!(state.store.below(&top.path).count() == WORKLOADS, "a workload was lost");
    ensure!(state.store.health("drops{point_too_large}") == Some(0.0));
    let exported_s = state.store.below(&top.path).map(|resource| resource.total(CPU_TIME)).sum();
    check_cpu(exported_s, &top, &steal, WORKLOADS)?;
    state.store.check()?;
    Ok(refused)
}

pub fn every_workload_arrives_in_requests_of_200_points_or_20_kb() -> Result<()> {
    for (protocol, temporality) in [(Protocol::Http, "cumulative"), (Protocol::Grpc, "delta")] {
        for (most_points, most_bytes, flag) in [
            (Some(200), None, "--otlp-max-points 200"),
            (None, Some(20_000), "--otlp-max-bytes 20kB"),
            // One workload alone has more points than this.
            (Some(5), None, "--otlp-max-points 5"),
        ] {
            let refused = |flag| {
                let receiver = Receiver::start(protocol)?;
                receiver.state().most_points = most_points;
                receiver.state().most_bytes = most_bytes;
                deliver(&receiver, &format!("--otlp-temporality {temporality} {flag}"))
            };
            ensure!(refused("")? > 0, "the limit was never reached");
            ensure!(refused(flag)? == 0, "{flag} was not kept to");
        }
    }
    Ok(())
}

pub fn a_point_that_is_too_large_by_itself_is_counted_and_dropped() -> Result<()> {
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let receiver = Receiver::start(Protocol::Http)?;
    receiver.state().most_bytes = Some(3000);
    let agent =
        Agent::start(&mut cgmeter(&format!("run -e cs --interval 100ms {}", receiver.flags())))?;
    // Any request with a point of `long` also has its name, which alone is over the limit.
    let long = top.child("l".repeat(3500))?;
    let short = top.child("short")?;
    burn(&long, 10)?;
    burn(&short, 100)?;
    receiver.endure(Mood::Accept, 1)?;
    agent.stop()?.said_once(&["too large for a request"])?;

    let state = receiver.state();
    let single_points = state.requests.iter().filter(|request| request.points == 1);
    let refused = single_points.filter(|request| request.is_too_large).count();
    let dropped = state.store.health("drops{point_too_large}");
    ensure!(refused > 0 && dropped == Some(refused as f64), "{dropped:?} of {refused} are counted");
    check_cpu(state.store.total(&short.path, CPU_TIME), &short, &steal, 1)?;
    state.store.check()
}

pub fn by_default_requests_are_filled_to_a_megabyte() -> Result<()> {
    const MAX_BYTES: usize = 1_000_000;
    /// A request counts as full within 1% of the limit.
    const FULL_BYTES: usize = 990_000;
    let receiver = Receiver::start(Protocol::Grpc)?;
    let top = Cgroup::fresh()?;
    let agent =
        Agent::start(&mut cgmeter(&format!("run -e cs --interval 1h {}", receiver.flags())))?;
    churn(&top, 1500, 10)?;
    agent.stop()?;
    let state = receiver.state();
    let requests = state.requests.iter().filter(|request| request.has_workloads);
    let sizes: Vec<_> = requests.map(|request| request.bytes).collect();
    println!("requests of {sizes:?} bytes");
    let (last, full) = sizes.split_last().context("no requests")?;
    ensure!(full.len() >= 2 && full.iter().all(|bytes| (FULL_BYTES..=MAX_BYTES).contains(bytes)));
    ensure!(*last <= MAX_BYTES);
    ensure!(state.store.below(&top.path).count() == 1500);
    state.store.check()
}
