//! Receivers that are down, hung, slow, busy or refusing.

use std::time::Duration;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{Agent, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::load::Process;
use cgmeter_tests::receiver::{Mood, Protocol, Receiver};
use cgmeter_tests::wait_until;

use crate::backends::free_address;
use crate::churn::{check_cpu, churn};

const CPU: &str = "cgmeter.cpu.time";

/// One workload runs throughout, and others begin and end within each kind of outage.
fn check_outages(protocol: Protocol, temporality: &str) -> Result<()> {
    let (top, steal, address) = (Cgroup::fresh()?, Steal::start()?, free_address()?);
    let flags = format!(
        "run -e cs --interval 50ms --otlp-timeout 1s --otlp-temporality {temporality} \
         --otlp-endpoint http://{address} --otlp-protocol {}",
        protocol.name()
    );
    let agent = Agent::start(&mut cgmeter(&flags))?;
    let steady = top.child("steady")?;
    let load = Process::load(&steady, "spin --burn-us 5000 --sleep-us 10000")?;
    churn(&top.child("unreachable")?, 20, 2000)?;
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
        churn(&top.child(number.to_string())?, 20, 2000)?;
        receiver.endure(mood, if mood == Mood::Refuse { 20 } else { 1 })?;
    }
    // A request that was stored unanswered is refused when it comes again.
    receiver.endure(Mood::Hang, 1)?;
    receiver.endure(Mood::Refuse, 2)?;
    receiver.endure(Mood::Accept, 2)?;
    load.freeze()?;
    agent.stop()?;

    let state = receiver.state();
    let store = &state.store;
    ensure!(store.below(&top.path).count() == 1 + 6 * 20, "a workload was lost");
    check_cpu(store.total(&steady.path, CPU), &steady, &steal, 1)?;
    check_cpu(store.below(&top.path).map(|it| it.total(CPU)).sum(), &top, &steal, 120)?;
    // Refused deltas of the agent's own are sent again, so none of its count is lost.
    let counted =
        store.resources.values().map(|it| it.total("cgmeter.agent.export.requests{failed}"));
    let has_failed = |mood| matches!(mood, Mood::Down | Mood::Hang | Mood::Busy(_));
    let failed = state.requests.iter().filter(|it| it.has_workloads && has_failed(it.mood)).count();
    // One more never reached a receiver.
    let counted: f64 = counted.sum();
    ensure!(
        counted > failed as f64,
        "it counted {counted} failures, and the receiver saw {failed}"
    );
    store.check()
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
        let dropped =
            store.resources.values().map(|it| it.total("cgmeter.agent.drops{data_refused}"));
        ensure!(dropped.sum::<f64>() > 0.0, "nothing was counted as dropped");
        store.check()?;
    }
    Ok(())
}

pub fn a_long_outage_costs_names_past_a_bound_but_no_memory_and_no_usage() -> Result<()> {
    let (top, steal, receiver) =
        (Cgroup::fresh()?, Steal::start()?, Receiver::start(Protocol::Http)?);
    let flags = format!(
        "run -e cs --interval 20ms --max-workloads 300 --include {} {}",
        top.path,
        receiver.flags()
    );
    let agent = Agent::start(&mut cgmeter(&flags))?;
    receiver.endure(Mood::Down, 1)?;
    // Each round is under `--max-workloads`, so it is the backlog that fills.
    let mut resident_mib = Vec::new();
    for round in 0..10 {
        churn(&top.child(round.to_string())?, 280, 200)?;
        receiver.endure(Mood::Down, 2)?;
        resident_mib.push(agent.resident_mib()?);
    }
    receiver.endure(Mood::Accept, 3)?;
    agent.stop()?.said_once(&["backlog is full"])?;

    println!("resident MiB by round: {resident_mib:.1?}");
    // Keeping the last six rounds would take 4 MiB.
    ensure!(resident_mib[9] < resident_mib[3] + 2.0);
    let store = &receiver.state().store;
    ensure!(
        store.below(&top.path).count() <= 603 && store.health("drops{backlog_full}") > Some(0.0)
    );
    let named_s: f64 = store.below(&top.path).map(|it| it.total(CPU)).sum();
    check_cpu(named_s + store.total("overflow", CPU), &top, &steal, 2800)?;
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
        let requests: Vec<_> = state.requests.iter().filter(|it| it.has_workloads).collect();
        for pair in requests.windows(2).filter(|pair| pair[0].mood == Mood::Busy(Some(2))) {
            ensure!(pair[1].at - pair[0].at >= Duration::from_secs(2), "it came back early");
        }
        let partial = requests.iter().filter(|it| it.mood == Mood::Partial(3)).count();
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
    let busy = state.requests.iter().filter(|it| it.has_workloads && it.mood == Mood::Busy(None));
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
