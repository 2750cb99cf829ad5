//! Receivers that are down, hung, slow, busy or refusing.

use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::host::free_address;
use cgmeter_tests::load::Process;
use cgmeter_tests::receiver::{Mood, Protocol, Receiver, Store};
use cgmeter_tests::wait_until;

use crate::host::churn::{check_cpu, churn};

const CPU_TIME: &str = "cgmeter.cpu.time";

/// How many cgroups begin and end in each outage.
const BRIEF_PER_OUTAGE: usize = 20;

/// One workload runs throughout, and others begin and end within each kind of outage.
fn check_outages(protocol: Protocol, temporality: &str) -> Result<()> {
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let address = free_address()?;
    let flags = format!(
        "run -e cs --interval 50ms --otlp-timeout 1s --otlp-temporality {temporality} \
         --otlp-endpoint http://{address} --otlp-protocol {}",
        protocol.name()
    );
    let agent = Agent::start(&mut cgmeter(&flags))?;
    let steady = top.child("steady")?;
    let load = Process::load(&steady, "spin --burn-us 5000 --sleep-us 10000")?;
    churn(&top.child("unreachable")?, BRIEF_PER_OUTAGE, 2000)?;
    wait_until("a failure", || Ok(agent.log().contains("cannot be reached")))?;
    let receiver = Receiver::listen(protocol, address, None)?;
    let moods = [
        Mood::Down,
        Mood::Hang,
        Mood::Slow(Duration::from_millis(300)),
        Mood::Busy(None),
        Mood::Refuse,
    ];
    for (number, mood) in moods.into_iter().enumerate() {
        receiver.endure(Mood::Accept, 1)?;
        receiver.endure(mood, 1)?;
        churn(&top.child(number.to_string())?, BRIEF_PER_OUTAGE, 2000)?;
        let requests = if mood == Mood::Refuse { 20 } else { 1 };
        receiver.endure(mood, requests)?;
    }
    // A request that was stored unanswered is refused when it comes again.
    receiver.endure(Mood::Hang, 1)?;
    receiver.endure(Mood::Refuse, 2)?;
    receiver.endure(Mood::Accept, 2)?;
    load.freeze()?;
    agent.stop()?;

    let state = receiver.state();
    let store = &state.store;
    // There was an outage for each mood, and one before the receiver listened.
    let brief = (moods.len() + 1) * BRIEF_PER_OUTAGE;
    ensure!(store.below(&top.path).count() == 1 + brief, "a workload was lost");
    check_cpu(store.total(&steady.path, CPU_TIME), &steady, &steal, 1)?;
    let exported_s = store.below(&top.path).map(|resource| resource.total(CPU_TIME)).sum();
    check_cpu(exported_s, &top, &steal, brief)?;

    // The agent sends its own refused deltas again, so its count of failures is complete.
    let counted = sum_over_resources(store, "cgmeter.agent.export.requests{failed}");
    let is_failure = |mood| matches!(mood, Mood::Down | Mood::Hang | Mood::Busy(_));
    let requests = state.requests.iter().filter(|request| request.has_workloads);
    let failed = requests.filter(|request| is_failure(request.mood)).count();
    // At least one more request failed before the receiver listened.
    ensure!(
        counted > failed as f64,
        "it counted {counted} failures, and the receiver saw {failed}"
    );
    store.check()
}

fn sum_over_resources(store: &Store, series: &str) -> f64 {
    store.resources.values().map(|resource| resource.total(series)).sum()
}

pub fn cumulative_totals_are_exact_after_outages_over_http() -> Result<()> {
    check_outages(Protocol::Http, "cumulative")
}

pub fn delta_totals_are_exact_after_outages_over_grpc() -> Result<()> {
    check_outages(Protocol::Grpc, "delta")
}

pub fn a_delta_in_doubt_that_is_refused_for_itself_is_dropped_and_counted() -> Result<()> {
    for protocol in [Protocol::Http, Protocol::Grpc] {
        let receiver = Receiver::start(protocol)?;
        let flags = "run -e cs --interval 50ms --otlp-timeout 1s --otlp-temporality delta";
        let agent = Agent::start(&mut cgmeter(&format!("{flags} {}", receiver.flags())))?;
        receiver.endure(Mood::Hang, 1)?;
        receiver.endure(Mood::Unprocessable, 3)?;
        receiver.endure(Mood::Accept, 2)?;
        agent.stop()?;

        // The agent's own count is in deltas too, and those were refused with the rest.
        let store = &receiver.state().store;
        let dropped = sum_over_resources(store, "cgmeter.agent.drops{data_refused}");
        ensure!(dropped > 0.0, "nothing was counted as dropped");
        store.check()?;
    }
    Ok(())
}

pub fn a_long_outage_costs_names_past_a_bound_but_no_memory_and_no_usage() -> Result<()> {
    const MAX_WORKLOADS: usize = 300;
    const ROUNDS: usize = 10;
    /// A round stays under `--max-workloads`, so it is the backlog that fills.
    const BRIEF_PER_ROUND: usize = 280;
    /// The most that the agent may grow over the last six rounds. Keeping them would take 4 MiB.
    const MAX_GROWTH_MIB: f64 = 2.0;
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let receiver = Receiver::start(Protocol::Http)?;
    let flags = format!(
        "run -e cs --interval 20ms --max-workloads {MAX_WORKLOADS} --include {} {}",
        top.path,
        receiver.flags()
    );
    let agent = Agent::start(&mut cgmeter(&flags))?;
    receiver.endure(Mood::Down, 1)?;
    let mut resident_mib = Vec::new();
    for round in 0..ROUNDS {
        churn(&top.child(round.to_string())?, BRIEF_PER_ROUND, 200)?;
        receiver.endure(Mood::Down, 2)?;
        resident_mib.push(agent.resident_mib()?);
    }
    receiver.endure(Mood::Accept, 3)?;
    agent.stop()?.said_once(&["backlog is full"])?;

    println!("resident MiB by round: {resident_mib:.1?}");
    ensure!(resident_mib[ROUNDS - 1] < resident_mib[ROUNDS - 1 - 6] + MAX_GROWTH_MIB);
    let store = &receiver.state().store;
    ensure!(store.below(&top.path).count() <= 2 * MAX_WORKLOADS + 3);
    ensure!(store.health("drops{backlog_full}") > Some(0.0));
    let named_s: f64 = store.below(&top.path).map(|resource| resource.total(CPU_TIME)).sum();
    check_cpu(named_s + store.total("overflow", CPU_TIME), &top, &steal, ROUNDS * BRIEF_PER_ROUND)?;
    store.check()
}

pub fn a_request_to_wait_is_obeyed_and_a_partial_success_is_counted() -> Result<()> {
    for protocol in [Protocol::Http, Protocol::Grpc] {
        let receiver = Receiver::start(protocol)?;
        let agent =
            Agent::start(&mut cgmeter(&format!("run -e cs --interval 50ms {}", receiver.flags())))?;
        receiver.endure(Mood::Busy(Some(2)), 1)?;
        receiver.endure(Mood::Partial(3), 4)?;
        receiver.endure(Mood::Accept, 1)?;
        agent.stop()?.said_once(&["rejected some data points"])?;

        let state = receiver.state();
        let requests: Vec<_> =
            state.requests.iter().filter(|request| request.has_workloads).collect();
        for pair in requests.windows(2).filter(|pair| pair[0].mood == Mood::Busy(Some(2))) {
            ensure!(pair[1].at - pair[0].at >= Duration::from_secs(2), "it came back early");
        }
        let partial = requests.iter().filter(|request| request.mood == Mood::Partial(3)).count();
        ensure!(state.store.health("drops{point_rejected}") == Some(3.0 * partial as f64));
        state.store.check()?;
    }
    Ok(())
}

pub fn retries_back_off() -> Result<()> {
    let receiver = Receiver::start(Protocol::Http)?;
    let _agent =
        Agent::start(&mut cgmeter(&format!("run -e cs --interval 20ms {}", receiver.flags())))?;
    receiver.endure(Mood::Busy(None), 5)?;
    let state = receiver.state();
    let requests = state.requests.iter().filter(|request| request.has_workloads);
    let busy = requests.filter(|request| request.mood == Mood::Busy(None));
    let times: Vec<_> = busy.map(|request| request.at).collect();
    // Jitter can halve each pause. A slow machine only makes them longer.
    for (pair, least_ms) in times.windows(2).zip([100, 200, 400, 500]) {
        ensure!(pair[1] - pair[0] >= Duration::from_millis(least_ms), "{times:?}");
    }
    Ok(())
}

pub fn figures_that_cannot_be_delivered_at_the_end_are_a_failure() -> Result<()> {
    let receiver = Receiver::start(Protocol::Http)?;
    receiver.state().mood = Mood::Down;
    let run = output(&mut cgmeter(&format!("run -e cs --duration 50ms {}", receiver.flags())))?;
    ensure!(run.status.code() == Some(1));
    run.said_once(&["error", "could not be delivered"])
}
