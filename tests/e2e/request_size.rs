//! Receivers that limit the size of a request.

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::receiver::{Mood, Protocol, Receiver};

use crate::churn::{burn, check_cpu, churn};

const CPU: &str = "cgmeter.cpu.time";

/// Sends 200 brief workloads, which must all arrive. Returns how many requests were too large.
fn deliver(receiver: &Receiver, flags: &str) -> Result<usize> {
    let (top, steal) = (Cgroup::fresh()?, Steal::start()?);
    let flags = format!("run -e cs --interval 300ms {flags} {}", receiver.flags());
    let agent = Agent::start(&mut cgmeter(&flags))?;
    churn(&top, 200, 1000)?;
    agent.stop()?;

    let state = receiver.state();
    let refused = state.requests.iter().filter(|it| it.is_too_large).count();
    println!("{flags}: {refused} of {} requests were too large", state.requests.len());
    ensure!(state.store.below(&top.path).count() == 200, "a workload was lost");
    ensure!(state.store.health("drops{point_too_large}") == Some(0.0));
    check_cpu(state.store.below(&top.path).map(|it| it.total(CPU)).sum(), &top, &steal, 200)?;
    state.store.check().map(|()| refused)
}

pub fn every_workload_arrives_in_requests_of_200_points_or_20_kb() -> Result<()> {
    for (protocol, temporality) in [(Protocol::Http, "cumulative"), (Protocol::Grpc, "delta")] {
        for (most_points, most_bytes, flag) in [
            (Some(200), None, "--otlp-max-points 200"),
            (None, Some(20_000), "--otlp-max-bytes 20kB"),
            // Less than one workload has.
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
    let (top, steal, receiver) =
        (Cgroup::fresh()?, Steal::start()?, Receiver::start(Protocol::Http)?);
    receiver.state().most_bytes = Some(3000);
    let agent =
        Agent::start(&mut cgmeter(&format!("run -e cs --interval 100ms {}", receiver.flags())))?;
    // Each of its points comes with its name.
    let (long, short) = (top.child("l".repeat(3500))?, top.child("short")?);
    burn(&long, 10)?;
    burn(&short, 100)?;
    receiver.endure(Mood::Accept, 1)?;
    agent.stop()?.said_once(&["too large for a request"])?;

    let state = receiver.state();
    let refused = state.requests.iter().filter(|it| it.is_too_large && it.points == 1).count();
    let dropped = state.store.health("drops{point_too_large}");
    ensure!(refused > 0 && dropped == Some(refused as f64), "{dropped:?} of {refused} are counted");
    check_cpu(state.store.total(&short.path, CPU), &short, &steal, 1)?;
    state.store.check()
}

pub fn by_default_requests_are_filled_to_a_megabyte() -> Result<()> {
    let (receiver, top) = (Receiver::start(Protocol::Grpc)?, Cgroup::fresh()?);
    let agent =
        Agent::start(&mut cgmeter(&format!("run -e cs --interval 1h {}", receiver.flags())))?;
    churn(&top, 1500, 10)?;
    agent.stop()?;
    let state = receiver.state();
    let sizes: Vec<_> =
        state.requests.iter().filter(|it| it.has_workloads).map(|it| it.bytes).collect();
    println!("requests of {sizes:?} bytes");
    let (last, full) = sizes.split_last().context("no requests")?;
    ensure!(full.len() >= 2 && full.iter().all(|bytes| (990_000..=1_000_000).contains(bytes)));
    ensure!(*last <= 1_000_000 && state.store.below(&top.path).count() == 1500);
    state.store.check()
}
