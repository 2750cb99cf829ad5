//! Workloads that are named and grouped with no runtime to ask.

use std::fs;

use anyhow::{Result, ensure};
use cgmeter_tests::agent::{Agent, Rows, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::{self};
use cgmeter_tests::load::Process;
use cgmeter_tests::scenarios::containers::log_for;

/// Every row of `path`, from its first, must have this name and these attributes.
pub fn check_names(rows: &Rows, path: &str, name: &str, attributes: &[(&str, &str)]) -> Result<()> {
    let rows = rows.of(path).0;
    ensure!(!rows.is_empty(), "{name} has no row");
    println!("{name}: {:?}", rows[0].attributes);
    for row in rows {
        let has = |(key, value): &(&str, &str)| {
            row.attributes.get(*key).is_some_and(|actual| actual == value)
        };
        ensure!(row.name == name && attributes.iter().all(has), "{row:?}");
    }
    Ok(())
}

pub fn tenants_below_one_service_blame_each_other() -> Result<()> {
    let top = Cgroup::fresh()?;
    let cpu = host::last_cpu()?;
    for (service, [parent_name, one_name, other_name], flags) in [
        ("pbs_jobs.service", ["jobid", "7.head", "8.head"], ""),
        ("ci.service", ["builds", "red", "blue"], "--split */ci.service/builds/*"),
    ] {
        let service = top.child(service)?;
        let parent = service.child(parent_name)?;
        let one = parent.child(one_name)?;
        let other = parent.child(other_name)?;
        let step = other.child("step")?;
        let spin = format!("spin --cpu {cpu}");
        let agent = Agent::stat(&format!("-e cs {flags}"))?;
        let loads = [Process::load(&one, &spin)?, Process::load(&step, &spin)?];
        one.wait_for_cpu(0.4)?;
        for load in &loads {
            load.freeze()?;
        }
        let rows = agent.stop()?.rows()?;
        check_names(&rows, &other.path, other_name, &[])?;
        let blamed_s = rows.of(&one.path).blame_s(&other.path);
        // The two share a CPU, so `one` waits for nearly all of the time in which `other` runs.
        ensure!(blamed_s > 0.8 * other.cpu_s()?, "{:?}", rows.of(&one.path).0);
    }
    Ok(())
}

pub fn logs_are_found_through_links_below_the_host_root_and_missed_aloud() -> Result<()> {
    const UID: &str = "4d2a8e61-07bc-4f35-9a1d-6c3b5e7f9a02";
    let top = Cgroup::fresh()?;
    let root = tempfile::tempdir()?;
    let id = "e".repeat(64);
    let kubepods = top.child("kubepods")?;
    let pod = kubepods.child(format!("pod{UID}"))?;
    let container = pod.child(&id)?;
    let _load = Process::load(&container, "spin --sleep-us 5000")?;
    let flags = format!("-e cs --include {} --host-root {}", top.path, root.path().display());
    let run = |command| output(&mut cgmeter(&format!("{command} {flags}")))?.succeeded();
    let stat = "stat --format json --duration 300ms";

    run(stat)?.said_once(&["warning", "pods go by their ids"])?;
    ensure!(run("doctor")?.stdout.contains("pods go by their ids"));

    log_for(&root.path().join("big/log"), ["bank", "db-0", UID], ("pg", &id))?;
    fs::create_dir(root.path().join("var"))?;
    std::os::unix::fs::symlink("/big/log", root.path().join("var/log"))?;
    let named = run(stat)?;
    ensure!(!named.stderr.contains("go by their ids"));
    ensure!(!run("doctor")?.stdout.contains("go by their ids"));
    check_names(&named.rows()?, &container.path, "db-0/pg", &[("k8s.namespace.name", "bank")])
}
