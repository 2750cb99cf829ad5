//! What one tenant can do to the agent.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, PublicCopy};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::Steal;
use cgmeter_tests::load::burn;
use cgmeter_tests::{wait_for, wait_until};
use rustix::process::Signal;
use rustix::thread::CapabilitySet;

use crate::host::churn::{check_cpu, churn};
use crate::host::listen::{get, listen, value};

pub fn a_cgroup_that_cannot_be_listed_keeps_its_known_children_and_is_named() -> Result<()> {
    let top = Cgroup::fresh()?;
    let private = top.child("private")?;
    let old = private.child("old")?;
    fs::set_permissions(&private.dir, Permissions::from_mode(0o700))?;
    let copy = PublicCopy::new()?;
    let stat = "stat --format json --interval 200ms --log-level debug";
    let capabilities = CapabilitySet::BPF | CapabilitySet::PERFMON;
    let agent = Agent::start(&mut copy.as_nobody(stat, capabilities))?;
    let seen = private.child("seen")?;
    let steal = Steal::start()?;
    burn(&old, 50)?;

    // These long names overflow the ring buffer while the agent is stopped, which causes a rescan.
    agent.process.signal(Signal::STOP)?;
    for number in 0..400 {
        drop(top.child(format!("{number:03000}"))?);
    }
    agent.process.signal(Signal::CONT)?;
    wait_until("the rescan", || Ok(agent.log().matches("cgroups under").count() >= 2))?;
    // A cgroup that is taken for removed loses its row within two seconds.
    agent.wait_intervals(12)?;
    burn(&seen, 200)?;
    let stat = agent.stop()?;
    check_cpu(stat.rows()?.of(&seen.path).cpu_s(), &seen, &steal, 1)?;
    stat.said_once(&["may not list", &private.path, "CAP_DAC_READ_SEARCH"])?;
    ensure!(!stat.stderr.contains("--max-cgroups"), "the warning gives a wrong cause");
    Ok(())
}

pub fn thousands_of_ended_workloads_leave_the_page_small_and_its_sum_exact() -> Result<()> {
    const ENDED: usize = 4000;
    /// How many ended workloads the page keeps. The others are summed as `overflow`.
    const KEPT: usize = 1000;
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let (agent, address) = listen(&format!("--interval 500ms --include {}", top.path))?;
    churn(&top, ENDED, 1000)?;
    // A back end keeps the last value of each series that it has ever seen.
    let mut stored_s = HashMap::new();
    let (page, shown) = wait_for("all of them to end", || {
        let page = get(&address, "/metrics")?;
        let lines = page.lines().filter(|line| line.starts_with("cgmeter_cpu_time_seconds_total{"));
        let mut shown = 0;
        for (series, seconds) in lines.filter_map(|line| line.rsplit_once(' ')) {
            stored_s.insert(series.to_owned(), seconds.to_owned());
            shown += 1;
        }
        let all_have_ended = value(&page, &["cgmeter_agent_workloads"]) == Some(0.0);
        Ok(all_have_ended.then_some((page, shown)))
    })?;
    println!("the page has {shown} workloads in {:.1} MB", page.len() as f64 / 1e6);
    ensure!(shown == KEPT + 1, "that is not {KEPT} and `overflow`");
    let dropped = value(&page, &["cgmeter_agent_drops", "page_full"]).context("no drops")?;
    ensure!(dropped == (ENDED - KEPT) as f64, "{dropped} are counted as dropped");
    let total_s = stored_s.values().flat_map(|seconds| seconds.parse::<f64>()).sum();
    check_cpu(total_s, &top, &steal, ENDED)?;
    agent.stop()?;
    Ok(())
}
