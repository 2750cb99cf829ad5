//! `run --record`, and the commands that read it.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, Finished, Rows, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::{self, Steal};
use cgmeter_tests::load::Process;
use cgmeter_tests::{close, wait_until};
use serde_json::Value;

use crate::churn::check_cpu;
use crate::guest::Guest;
use crate::listen::{get, listen, value};
use crate::terminal::{Terminal, contention, names_the_culprit};

pub fn record(folder: &Path, flags: &str) -> Result<Agent> {
    Agent::start(&mut cgmeter(&format!("run -e cpu-clock --record {} {flags}", folder.display())))
}

/// `cgmeter ARGS --from SOURCE`.
pub fn from(source: &Path, args: &str) -> Result<Finished> {
    output(cgmeter(args).arg("--from").arg(source))
}

fn json(source: &Path, args: &str) -> Result<Value> {
    Ok(serde_json::from_str(&from(source, &format!("{args} --format json"))?.succeeded()?.stdout)?)
}

fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn spin(cgroup: &Cgroup, flags: &str) -> Result<Process> {
    Process::load(cgroup, format!("spin --cpu {} {flags}", host::last_cpu()?).trim())
}

pub fn every_source_gives_the_totals_of_the_live_run() -> Result<()> {
    let (dir, top, steal) = (tempfile::tempdir()?, Cgroup::fresh()?, Steal::start()?);
    let (folder, file) = (dir.path().join("recording"), dir.path().join("saved"));
    let (agent, address) = listen(&format!("--interval 100ms --record {}", folder.display()))?;
    let loads = contention(&top)?;
    top.wait_for_cpu(1.5)?;
    // It is read while the agent writes.
    from(&folder, "why sufferer --duration 1s")?.succeeded()?;
    drop(loads);
    let sufferer = format!("{}/sufferer", top.path);
    let has_ended =
        || Ok(!from(&folder, "stat --duration 1s")?.succeeded()?.stdout.contains(&top.path));
    wait_until("the workloads to end", has_ended)?;
    let (page, served) =
        (get(&address, "/metrics")?, from(address.as_ref(), "stat --format json")?.rows()?);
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
    let (dir, top, limited) = (tempfile::tempdir()?, Cgroup::fresh()?, Cgroup::limited(100_000)?);
    let (folder, [web, backup, etl]) =
        (dir.path(), ["web-of-last-night", "backup", "etl"].map(|name| top.child(name)));
    let (web, backup, etl) = (web?, backup?, etl?);
    let (agent, server) =
        (record(folder, "--interval 250ms")?, spin(&web, "--burn-us 2000 --sleep-us 2000")?);
    // Each returns its middle, and is followed by a calm.
    let during = |load: Option<Process>| {
        sleep(Duration::from_secs(1));
        let middle = rfc3339(SystemTime::now());
        sleep(Duration::from_secs(1));
        drop(load);
        sleep(Duration::from_secs(3));
        middle
    };
    let first = during(Some(spin(&backup, "--threads 2")?));
    let second = during(Some(spin(&etl, "--threads 12")?));
    drop(server);
    limited.limit_cpu(10_000)?;
    let third = during(Some(spin(&limited, "")?));
    let (web_path, limited_path) = (web.path.clone(), limited.path.clone());
    drop((agent, web, backup, etl, limited, top));

    for (subject, time, verdict, culprit) in [
        (&*web_path, &first, "neighbour", Some("backup")),
        ("web-of-last-night", &second, "neighbour", Some("etl")),
        (
            &format!("{}etl", web_path.trim_end_matches("web-of-last-night")),
            &second,
            "own_threads",
            None,
        ),
        (&limited_path, &third, "quota", None),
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
        let is_then =
            |it: &Value| it["start"].as_str() < Some(time) && Some(time) < it["end"].as_str();
        episodes.iter().any(|it| it["culprit"]["name"] == culprit && is_then(it))
    };
    ensure!(
        worst["culprit"]["name"] == "etl"
            && has_episode("backup", &first)
            && has_episode("etl", &second),
        "{worst}"
    );
    ensure!(
        worst["gaps"][0].is_object() && worst["notes"].to_string().contains("of the 8h asked for"),
        "{worst}"
    );
    let host = from(folder, "why --since 1h --duration 1s")?.succeeded()?.stdout;
    ensure!(host.contains("Because of etl") && host.contains("its own CPU quota"), "{host}");
    from(folder, "why web-of-last-night --at 1h")?.refused(1, &["has no data from"])?;

    // The zone is the reader's, and is named.
    let mut in_tokyo =
        cgmeter(&format!("why {limited_path} --at {third} --from {}", folder.display()));
    ensure!(output(in_tokyo.env("TZ", "JST-9"))?.stdout.contains(" JST\n"));
    Ok(())
}

pub fn a_kill_loses_only_the_interval_in_progress_and_a_restart_may_change_the_events() -> Result<()>
{
    let (dir, mut printed) = (tempfile::tempdir()?, 0);
    for (round, flags) in
        ["", "", "--wait-buckets 3ms", "", "-e page-faults"].into_iter().enumerate()
    {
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
        let this_round = agent.wait()?.stdout.matches(", over ").count();
        let read = from(dir.path(), "stat --interval 10ms --format json")?.succeeded()?;
        ensure!(
            !read.stderr.contains("damaged") && !read.stderr.contains("cannot"),
            "{}",
            read.stderr
        );
        let recorded = read.rows()?.intervals().len();
        ensure!(
            recorded + 1 >= printed + this_round,
            "{recorded} of {} are recorded",
            printed + this_round
        );
        printed = recorded;
    }
    let totals = Rows::parse(&from(dir.path(), "stat --format json")?.succeeded()?.stdout)?;
    let has_faults =
        |rows: &&[cgmeter_tests::agent::Row]| rows[0].events.contains_key("page-faults");
    ensure!(
        Vec::from_iter(totals.intervals().iter().map(has_faults)) == [false, false, false, true]
    );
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

pub fn diff_follows_a_container_across_a_restart() -> Result<()> {
    let (dir, top) = (tempfile::tempdir()?, Cgroup::fresh()?);
    // A VM keeps its name, and gets a new number.
    let [old, new] = [1, 2].map(|number| top.child(format!("qemu-{number}-shop.libvirt-qemu")));
    let (old, new, steady, etl) = (old?, new?, top.child("steady")?, top.child("etl")?);
    let _steady = Process::load(&steady, "bursts 10 50 --cpu 0")?;
    let (before, agent) = (
        spin(&old, "--burn-us 1000 --sleep-us 3000")?,
        record(dir.path(), &format!("--interval 100ms --include {}", top.path))?,
    );
    sleep(Duration::from_secs(3));
    drop(before);
    let (deploy, _after) =
        (rfc3339(SystemTime::now()), [spin(&new, "--threads 2")?, spin(&etl, "")?]);
    sleep(Duration::from_secs(3));
    agent.stop()?;

    let args = format!("diff --at {deploy} --duration 2500ms");
    print!("{}", from(dir.path(), &args)?.succeeded()?.stdout);
    let diff = json(dir.path(), &args)?;
    let changes = |name| {
        diff["workloads"].as_array()?.iter().find(|it| it["name"] == name)?["changes"].as_array()
    };
    let of_shop = changes("shop").context("shop is not listed")?;
    ensure!(
        of_shop.iter().any(|it| it["culprit"] == "etl")
            && of_shop.iter().any(|it| it["figure"] == "cpu"),
        "{diff}"
    );
    ensure!(
        diff["workloads"][0]["cgroups_before"][0] == *old.path
            && diff["workloads"][0]["cgroups_after"][0] == *new.path,
        "{diff}"
    );
    ensure!(changes("steady").into_iter().flatten().all(|it| it["figure"] != "cpu"), "{diff}");

    let [earlier, later] = ["earlier", "later"].map(|name| dir.path().join(name));
    from(dir.path(), &format!("save --until {deploy} -o {}", earlier.display()))?.succeeded()?;
    from(dir.path(), &format!("save --since {deploy} -o {}", later.display()))?.succeeded()?;
    let of_files = json(&later, &format!("diff shop --against {}", earlier.display()))?;
    ensure!(
        of_files["workloads"][0]["name"] == "shop" && of_files["workloads"][1].is_null(),
        "{of_files}"
    );
    Ok(())
}

pub fn top_goes_back_to_an_incident_and_returns() -> Result<()> {
    let (dir, top) = (tempfile::tempdir()?, Cgroup::fresh()?);
    let flags = format!("--interval 1s --include {}", top.path);
    let (_agent, address) = listen(&format!("{flags} --record {}", dir.path().display()))?;
    let sources = [format!("--from {}", dir.path().display()), format!("--from {address}"), flags];
    wait_until("an interval", || Ok(from(dir.path(), "stat")?.status.success()))?;
    let terminals = sources.map(|source| Terminal::run("TZ=UTC", &format!("top {source}")));
    let terminals = terminals.into_iter().collect::<Result<Vec<_>>>()?;
    let wait_all = |what, shows: &dyn Fn(&str) -> bool| {
        terminals.iter().try_for_each(|it| it.wait(what, shows).map(drop))
    };
    wait_all("a calm", &|screen| screen.contains(" workloads"))?;
    let loads = contention(&top)?;
    wait_all("the incident", &names_the_culprit)?;
    let then = rfc3339(SystemTime::now())[11..19].to_owned();
    sleep(Duration::from_secs(1));
    drop(loads);
    wait_all("its end", &|screen| !screen.contains("sufferer"))?;

    let is_past = |screen: &str| screen.contains(" PAST");
    for terminal in &terminals {
        let heading = |screen: String| screen.lines().next().unwrap_or_default().to_owned();
        terminal.press("b")?;
        let onset = heading(
            terminal.wait("the incident", |screen| is_past(screen) && names_the_culprit(screen))?,
        );
        terminal.press("[")?;
        terminal.wait("a step back", |screen| is_past(screen) && !screen.starts_with(&onset))?;
        terminal.press("n")?;
        terminal.wait("the incident again", |screen| screen.starts_with(&onset))?;
        terminal.press("t noon Enter")?;
        terminal.wait("the complaint", |screen| screen.contains("`noon` is not a time"))?;
        terminal.press("t 1h Enter")?;
        terminal.wait("the lack", |screen| screen.contains("There is no data at"))?;
        terminal.press(&format!("t {then} Enter ]"))?;
        terminal
            .wait("that time", |screen| is_past(screen) && !screen.contains("There is no data"))?;
        terminal.press("L")?;
        terminal.wait("the present", |screen| !is_past(screen) && !screen.contains("sufferer"))?;
    }
    Terminal::run("TZ=UTC", &format!("top --from {address} --at {then}"))?
        .wait("the past", is_past)
        .map(drop)
}

pub fn bad_disks_clock_steps_and_a_power_cut_lose_nothing() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let kept_disk = Some(dir.path().join("disk"));
    let guest = Guest { has_slow_disk: true, kept_disk, ..Guest::new("amd64-6.1-devices", 2) };
    let intervals = |scenarios: &[&str]| {
        let console = guest.boot(scenarios, None)?;
        anyhow::Ok(
            console
                .lines()
                .find_map(|line| line.strip_prefix("intervals: "))
                .context("no count")?
                .parse::<u32>()?,
        )
    };
    let measured = intervals(&[
        "recording_across_clock_steps",
        "disks_in_trouble",
        "record_until_the_power_cut",
    ])?;
    let kept = intervals(&["after_the_power_cut"])?;
    // One may have been on its way, and the journal of the one before not yet removed for good.
    ensure!(kept + 2 >= measured, "{kept} of {measured} intervals outlasted the power cut");
    Ok(())
}
