//! A workload that is frozen, refused tasks, or dying.

use anyhow::{Result, ensure};
use rustix::process::Signal;

use super::{Case, Plan, Unavailable};
use crate::host;
use crate::score::expected::{Detail, Expected, MEMORY_FILES};
use crate::score::grade::entries;
use crate::score::meter::Pace::Open;
use crate::score::stage::Stage;

const STATES: &str = "states";

pub fn frozen_by_v2() -> Case {
    Case::new(Expected::cause("cache", &["frozen"]), |stage| {
        let client = stage.redis_with_client("cache", "client")?;
        Ok(Plan::fault(client, |stage| stage.workload("cache")?.set("cgroup.freeze", 1)))
    })
    .in_group(STATES)
    .fitted()
}

/// It is the cgroup above it that is frozen.
pub fn frozen_by_v1() -> Case {
    let thaws_the_pod = Detail::Words("next_step", "/pod)");
    Case::new(Expected::cause("pod/cache", &["frozen"]).with(thaws_the_pod), |stage| {
        ensure!(stage.top().file("freezer.state").is_some(), Unavailable("v1 freezer mounted"));
        let client = stage.redis_with_client("pod/cache", "client")?;
        Ok(Plan::fault(client, |stage| stage.workload("pod")?.set("freezer.state", "FROZEN")))
    })
    .in_group(STATES)
    .fitted()
}

pub fn stopped() -> Case {
    Case::new(Expected::cause("cache", &["frozen"]), |stage| {
        let client = stage.redis_with_client("cache", "client")?;
        Ok(Plan::fault(client, |stage| stage.workload("cache")?.signal(Signal::STOP)))
    })
    .in_group(STATES)
    .fitted()
}

/// Its requests need three helpers at a time, and the limit leaves room for one.
pub fn out_of_pids() -> Case {
    Case::new(Expected::cause("api", &["pids"]).limit("api", &["pids.max"]), |stage| {
        let port = stage.node("api", 0.0, None)?;
        let api = stage.workload("api")?;
        let threads: u32 = api.get("pids.current")?.parse()?;
        let users = stage.calls("users", Open(15.0, 12), &format!("http {port} /convert"))?;
        Ok(Plan::fault(users, move |_| api.set("pids.max", threads + 1)))
    })
    .in_group(STATES)
    .fitted()
}

/// A helper never reaps its children, and they fill the limit.
pub fn zombies_fill_the_limit() -> Case {
    let expected =
        Expected::cause("api", &["pids"]).evidence("zombies", |count| count.as_u64() >= Some(50));
    Case::new(expected, |stage| {
        let port = stage.node("api", 0.0, None)?;
        let api = stage.workload("api")?;
        stage.start_script("api", "for n in $(seq 50); do sleep 2 & done; exec sleep 600")?;
        let users = stage.calls("users", Open(15.0, 12), &format!("http {port} /convert"))?;
        Ok(Plan::fault(users, move |_| api.set("pids.max", 50)))
    })
    .in_group(STATES)
    .fitted()
}

/// It aborts and is restarted every two seconds.
pub fn crash_loop() -> Case {
    let expected = Expected::cause("api", &["crash"]).evidence("deaths", |deaths| {
        entries(deaths)
            .any(|death| death["signal"] == "SIGABRT" && death["count"].as_u64() > Some(1))
    });
    Case::new(expected, |stage| {
        let port = stage.supervised_node("api", 0.0)?;
        let users = stage.calls("users", Open(50.0, 2), &format!("http {port} /"))?;
        Ok(Plan::fault(users, |stage| stage.write("abort", "").map(drop)))
    })
    .in_group(STATES)
    .fitted()
}

pub fn killed_at_its_limit() -> Case {
    let expected = Expected::cause("api", &["memory"]).limit("api", MEMORY_FILES);
    Case::new(expected, |stage| outgrow_the_limit(stage, 0.0)).in_group(STATES).fitted()
}

/// Each of the two delays the other, but that is not its trouble, and no reason to restrain it.
pub fn killed_on_a_shared_cpu() -> Case {
    let expected = Expected::cause("api", &["memory"]).limit("api", MEMORY_FILES);
    Case::new(expected.may_blame("api").server("web"), |stage| {
        for name in ["api", "web"] {
            stage.workload(name)?.set("cpuset.cpus", host::last_cpu()?)?;
        }
        stage.node_with_users("web", 0.25)?;
        outgrow_the_limit(stage, 5.0)
    })
    .fitted()
}

/// `api` comes to need about a third more than its limit, and is killed each time that it tries.
fn outgrow_the_limit(stage: &mut Stage, cpu_ms: f64) -> Result<Plan> {
    stage.workload("api")?.limit_memory(64)?;
    let port = stage.supervised_node("api", cpu_ms)?;
    let users = stage.calls("users", Open(50.0, 4), &format!("http {port} /"))?;
    Ok(Plan::fault(users, |stage| stage.write("grow", "").map(drop)))
}
