//! `run --record`, and the commands that read it.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, Finished, Row, Rows, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::{self, Steal};
use cgmeter_tests::load::Process;
use cgmeter_tests::{close, wait_until};
use serde_json::Value;

use crate::host::churn::check_cpu;
use crate::host::listen::{get, listen, value};

/// Starts an agent that records in `folder`.
pub fn record(folder: &Path, flags: &str) -> Result<Agent> {
    Agent::start(&mut cgmeter(&format!("run -e cpu-clock --record {} {flags}", folder.display())))
}

/// Runs `cgmeter ARGS --from SOURCE`.
pub fn from(source: &Path, args: &str) -> Result<Finished> {
    output(cgmeter(args).arg("--from").arg(source))
}

fn json(source: &Path, args: &str) -> Result<Value> {
    let finished = from(source, &format!("{args} --format json"))?.succeeded()?;
    Ok(serde_json::from_str(&finished.stdout)?)
}

pub fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// Starts two workloads on one CPU, so that `sufferer` waits behind `offender`.
pub fn contention(top: &Cgroup) -> Result<[(Process, Cgroup); 2]> {
    let spin = |name, threads| {
        let cgroup = top.child(name)?;
        let args = format!("spin --cpu {} --threads {threads}", host::last_cpu()?);
        anyhow::Ok((Process::load(&cgroup, &args)?, cgroup))
    };
    Ok([spin("sufferer", 1)?, spin("offender", 3)?])
}

fn spin(cgroup: &Cgroup, flags: &str) -> Result<Process> {
    Process::load(cgroup, format!("spin --cpu {} {flags}", host::last_cpu()?).trim())
}

pub fn every_source_gives_the_totals_of_the_live_run() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let top = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let folder = dir.path().join("recording");
    let file = dir.path().join("saved");
    let (agent, address) = listen(&format!("--interval 100ms --record {}", folder.display()))?;
    let loads = contention(&top)?;
    top.wait_for_cpu(1.5)?;
    // The recording can be read while the agent writes it.
    from(&folder, "why sufferer --duration 1s")?.succeeded()?;
    drop(loads);
    let sufferer = format!("{}/sufferer", top.path);
    let has_ended =
        || Ok(!from(&folder, "stat --duration 1s")?.succeeded()?.stdout.contains(&top.path));
    wait_until("the workloads to end", has_ended)?;
    let page = get(&address, "/metrics")?;
    let served = from(address.as_ref(), "stat --format json")?.rows()?;
    agent.stop()?;
    from(&folder, &format!("save -o {}", file.display()))?.succeeded()?;

    let stat = |source: &Path, flags| {
        from(source, &format!("stat --format json {flags}"))?.succeeded()?.rows()
    };
    for rows in [
        served,
        stat(&folder, "")?,
        stat(&folder, "--interval 100ms")?,
        stat(&file, "--interval 1s")?,
    ] {
        let own = rows.of(&sufferer);
        for (series, recorded) in [
            ("cgmeter_cpu_time_seconds_total{", own.cpu_s()),
            ("cgmeter_sched_wait_time_seconds_total{", own.wait_s()),
            ("cgmeter_sched_wait_duration_seconds_count{", own.sum(|row| row.waits)),
            ("cgmeter_perf_events_total{", own.count("cpu-clock")),
            ("cgmeter_blame_workload=\"offender\"", own.blame_s(&format!("{}/offender", top.path))),
        ] {
            let label = format!("cgmeter_cgroup_path=\"{sufferer}\"");
            close(series, recorded, value(&page, &[series, &label]).context(series)?, 1e-7)?;
        }
        let below =
            rows.filter(|row| row.cgroup.as_ref().is_some_and(|path| path.starts_with(&top.path)));
        check_cpu(below.cpu_s(), &top, &steal, 2)?;
    }
    let csv = |source| {
        anyhow::Ok(from(source, "stat --format csv --interval 100ms")?.succeeded()?.stdout)
    };
    ensure!(csv(&folder)? == csv(&file)? && csv(&file)?.contains(&sufferer));
    from(&file, &format!("save -o {}", file.display()))?
        .refused(2, &["is a part of what --from reads"])
}

pub fn incidents_are_explained_from_disk_after_the_agent_and_the_cgroups_are_gone() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let top = Cgroup::fresh()?;
    let limited = Cgroup::limited(100_000)?;
    let folder = dir.path();
    let web = top.child("web-of-last-night")?;
    let backup = top.child("backup")?;
    let etl = top.child("etl")?;
    let agent = record(folder, "--interval 250ms")?;
    let server = spin(&web, "--burn-us 2000 --sleep-us 2000")?;
    // An incident lasts 2 s, and 3 s of calm follow. This returns the time of its middle.
    let incident = |load: Process| {
        sleep(Duration::from_secs(1));
        let middle = rfc3339(SystemTime::now());
        sleep(Duration::from_secs(1));
        drop(load);
        sleep(Duration::from_secs(3));
        middle
    };
    let during_backup = incident(spin(&backup, "--threads 2")?);
    let during_etl = incident(spin(&etl, "--threads 12")?);
    drop(server);
    limited.limit_cpu(10_000)?;
    let during_quota = incident(spin(&limited, "")?);
    let web_path = web.path.clone();
    let etl_path = etl.path.clone();
    let limited_path = limited.path.clone();
    drop((agent, web, backup, etl, limited, top));

    for (subject, time, verdict, culprit) in [
        (&*web_path, &during_backup, "neighbour", Some("backup")),
        ("web-of-last-night", &during_etl, "neighbour", Some("etl")),
        (&etl_path, &during_etl, "own_threads", None),
        (&limited_path, &during_quota, "quota", None),
    ] {
        let answer = json(folder, &format!("why {subject} --at {time} --duration 1s"))?;
        println!("{}", answer["summary"]);
        ensure!(
            answer["verdict"] == verdict && answer["culprit"]["name"].as_str() == culprit,
            "{answer}"
        );
    }

    let worst = json(folder, "why web-of-last-night --since 8h --duration 500ms")?;
    let episodes = worst["episodes"].as_array().context("no episodes")?;
    let has_episode = |culprit, time: &str| {
        episodes.iter().any(|episode| {
            let spans_the_time =
                episode["start"].as_str() < Some(time) && Some(time) < episode["end"].as_str();
            episode["culprit"]["name"] == culprit && spans_the_time
        })
    };
    ensure!(worst["culprit"]["name"] == "etl", "{worst}");
    ensure!(has_episode("backup", &during_backup) && has_episode("etl", &during_etl), "{worst}");
    ensure!(worst["gaps"][0].is_object(), "{worst}");
    ensure!(worst["notes"].to_string().contains("of the 8h asked for"), "{worst}");
    let host = from(folder, "why --since 1h --duration 1s")?.succeeded()?.stdout;
    ensure!(host.contains("a neighbour, etl") && host.contains("its own CPU quota"), "{host}");
    from(folder, "why web-of-last-night --at 1h")?.refused(1, &["has no data from"])?;

    // Times are shown in the reader's time zone, with its name.
    let mut in_tokyo =
        cgmeter(&format!("why {limited_path} --at {during_quota} --from {}", folder.display()));
    ensure!(output(in_tokyo.env("TZ", "JST-9"))?.stdout.contains(" JST\n"));
    Ok(())
}

pub fn a_kill_loses_only_the_interval_in_progress_and_a_restart_may_change_the_events() -> Result<()>
{
    let dir = tempfile::tempdir()?;
    let mut recorded_before = 0;
    let flags_by_round = ["", "", "--wait-buckets 3ms", "", "-e page-faults"];
    for (round, flags) in flags_by_round.into_iter().enumerate() {
        let agent = record(dir.path(), &format!("--interval 200ms --exporter console {flags}"))?;
        if round == 0 {
            output(&mut cgmeter(&format!("run --record {}", dir.path().display())))?
                .refused(1, &["another agent is recording"])?;
        }
        let tables = || agent.printed().matches(", over ").count();
        wait_until("three intervals", || Ok(tables() >= 3))?;
        // An interval is written as it is printed, so the first of these kills fall in a write.
        sleep(Duration::from_millis(round as u64));
        agent.process.signal(rustix::process::Signal::KILL)?;
        let printed = agent.wait()?.stdout.matches(", over ").count();
        let read = from(dir.path(), "stat --interval 10ms --format json")?.succeeded()?;
        let log = &read.stderr;
        ensure!(!log.contains("damaged") && !log.contains("cannot"), "{log}");
        let recorded = read.rows()?.intervals().len();
        let expected = recorded_before + printed;
        // The kill may lose the interval that was being written.
        ensure!(recorded + 1 >= expected, "{recorded} of {expected} are recorded");
        recorded_before = recorded;
    }
    let totals = Rows::parse(&from(dir.path(), "stat --format json")?.succeeded()?.stdout)?;
    let counts_faults = |rows: &[Row]| rows[0].events.contains_key("page-faults");
    let has_faults: Vec<_> = totals.intervals().into_iter().map(counts_faults).collect();
    ensure!(has_faults == [false, false, false, true]);
    from(dir.path(), "stat --format csv")?.refused(1, &["counted other events from", "--until"])
}

pub fn what_is_no_recording_is_refused() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("notes.txt");
    from(dir.path(), "why")?.refused(1, &["has no recorded intervals"])?;
    from("no/such".as_ref(), "why")?.refused(1, &["cannot read no/such", "No such file"])?;
    fs::write(&file, "not a recording\n".repeat(100))?;
    from(&file, "stat")?.refused(1, &["it is not a cgmeter recording"])?;
    output(&mut cgmeter(&format!("run --record {}", file.display())))?
        .refused(1, &["--record", "Not a directory"])
}

pub fn an_age_from_the_environment_drops_the_oldest() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let top = Cgroup::fresh()?;
    let folder = dir.path().display();
    let mut run =
        cgmeter(&format!("run -e cs --interval 200ms --include {} --record {folder}", top.path));
    output(cgmeter("run").env("CGMETER_RECORD_AGE", "0"))?.refused(2, &["shorter than 1s"])?;
    let agent = Agent::start(run.env("CGMETER_RECORD_AGE", "1s"))?;
    wait_until("a part", || Ok(fs::read_dir(dir.path())?.next().is_some()))?;
    wait_until("the first part to go", || Ok(!dir.path().join("part-000001.cgmeter").exists()))?;
    agent.stop()?;
    from(dir.path(), "stat")?.succeeded()?;
    Ok(())
}

pub fn diff_follows_a_container_across_a_restart() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let top = Cgroup::fresh()?;
    // A VM keeps its name, and gets a new number.
    let old = top.child("qemu-1-shop.libvirt-qemu")?;
    let new = top.child("qemu-2-shop.libvirt-qemu")?;
    let steady = top.child("steady")?;
    let etl = top.child("etl")?;
    let _steady = Process::load(&steady, "bursts 10 50 --cpu 0")?;
    let before = spin(&old, "--burn-us 1000 --sleep-us 3000")?;
    let agent = record(dir.path(), &format!("--interval 100ms --include {}", top.path))?;
    sleep(Duration::from_secs(3));
    drop(before);
    let restart_time = rfc3339(SystemTime::now());
    let _after = [spin(&new, "--threads 2")?, spin(&etl, "")?];
    sleep(Duration::from_secs(3));
    agent.stop()?;

    let args = format!("diff --at {restart_time} --duration 2500ms");
    print!("{}", from(dir.path(), &args)?.succeeded()?.stdout);
    let diff = json(dir.path(), &args)?;
    let changes = |name| {
        let workload =
            diff["workloads"].as_array()?.iter().find(|workload| workload["name"] == name)?;
        workload["changes"].as_array()
    };
    let of_shop = changes("shop").context("shop is not listed")?;
    ensure!(of_shop.iter().any(|change| change["culprit"] == "etl"), "{diff}");
    ensure!(of_shop.iter().any(|change| change["figure"] == "cpu"), "{diff}");
    let first_listed = &diff["workloads"][0];
    ensure!(first_listed["cgroups_before"][0] == *old.path, "{diff}");
    ensure!(first_listed["cgroups_after"][0] == *new.path, "{diff}");
    if let Some(of_steady) = changes("steady") {
        ensure!(of_steady.iter().all(|change| change["figure"] != "cpu"), "{diff}");
    }

    let [earlier, later] = ["earlier", "later"].map(|name| dir.path().join(name));
    from(dir.path(), &format!("save --until {restart_time} -o {}", earlier.display()))?
        .succeeded()?;
    from(dir.path(), &format!("save --since {restart_time} -o {}", later.display()))?
        .succeeded()?;
    let of_files = json(&later, &format!("diff shop --against {}", earlier.display()))?;
    ensure!(
        of_files["workloads"][0]["name"] == "shop" && of_files["workloads"][1].is_null(),
        "{of_files}"
    );
    Ok(())
}
