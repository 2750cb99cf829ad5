//! The commands as processes: their statuses, their limits, and what they leave behind.

use std::fs;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, Rows, cgmeter, output, with_open_files};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::host::{self, Steal};
use cgmeter_tests::load::burn;
use cgmeter_tests::receiver::Mood;
use cgmeter_tests::{binary, close, wait_until};
use rustix::process::Signal;
use serde_json::Value;

use crate::host::churn::{check_cpu, export};

/// The commands of `bpf(2)` that open an object by its id.
const BPF_PROG_GET_FD_BY_ID: libc::c_int = 13;
const BPF_MAP_GET_FD_BY_ID: libc::c_int = 14;
const BPF_LINK_GET_FD_BY_ID: libc::c_int = 30;

pub fn stat_measures_a_command_and_returns_its_status() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let file = tempfile::NamedTempFile::new()?;
    let script = format!(
        "echo 0 >{}/cgroup.procs; {} burn 300000; echo done; exit 7",
        cgroup.dir.display(),
        binary("load").display()
    );
    let flags = format!("stat -e cs --format json -o {} -- /bin/sh -c", file.path().display());
    let stat = output(cgmeter(&flags).arg(script))?;
    ensure!(stat.status.code() == Some(7) && stat.stdout == "done\n", "{}", stat.stderr);
    let rows = Rows::parse(&fs::read_to_string(file)?)?;
    check_cpu(rows.of(&cgroup.path).cpu_s(), &cgroup, &steal, 2)?;

    let missing = output(&mut cgmeter("stat -e cs -- /no/such/program"))?;
    ensure!(missing.status.code() == Some(127));
    missing.said_once(&["cannot run /no/such/program"])
}

pub fn a_list_of_events_that_was_written_for_perf_runs() -> Result<()> {
    let events = "duration_time,user_time,cs/percore=1,name=n/,faults/name=n/";
    let stat = output(&mut cgmeter(&format!("stat --format json --duration 200ms -e {events}")))?;
    stat.said_once(&["user_time"])?;
    let rows = stat.succeeded()?.rows()?;
    let row = rows.0.first().context("no rows")?;
    ensure!(row.event("n").is_some() && row.event("n'").is_some(), "{row:?}");
    close("duration_time", row.metrics["duration_time"].unwrap_or(0.0), row.interval_s * 1e9, 0.01)
}

pub fn with_no_destination_run_prints_tables_and_says_how_to_export() -> Result<()> {
    let agent = Agent::start(&mut cgmeter("run --interval 50ms"))?;
    wait_until("two tables", || Ok(agent.printed().matches("WORKLOAD").count() >= 2))?;
    agent.stop()?.said_once(&["--otlp-endpoint"])
}

pub fn doctor_passes_and_predicts_the_overhead() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let socket = dir.path().join("absent.sock");
    let doctor = format!("doctor -e cpu-clock --format json --docker-socket {}", socket.display());
    let report = output(&mut cgmeter(&doctor))?.succeeded()?.stdout;
    let findings: Vec<Value> =
        report.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let detail = |check| {
        let finding = findings.iter().find(|finding| finding["check"] == check);
        finding.and_then(|finding| finding["detail"].as_str()).unwrap_or_default()
    };
    ensure!(detail("counters") == "counting `cpu-clock`", "{report}");
    let overhead = detail("overhead");
    ensure!(overhead.contains(" ns each") && !overhead.contains(" 0 ns"), "{report}");
    ensure!(detail("budget").contains("ns a reading"), "{report}");
    let warns_of_names =
        |finding: &Value| finding["check"] == "names" && finding["status"] == "warn";
    ensure!(findings.iter().any(warns_of_names), "{report}");
    ensure!(report.contains("absent.sock: No such"), "{report}");
    Ok(())
}

/// RHEL 9 calls itself 5.14, and has all that is needed.
pub fn an_old_version_number_neither_stops_the_agent_nor_hides_the_real_cause() -> Result<()> {
    let on_old_kernel = |args| {
        /// With this personality, `uname` reports Linux 2.6.
        const UNAME26: libc::c_ulong = 0x002_0000;
        let mut command = cgmeter(args);
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { command.pre_exec(|| Ok(_ = libc::personality(UNAME26))) };
        output(&mut command)
    };
    on_old_kernel("stat -e cs --duration 10ms")?.succeeded()?;
    let mistyped = on_old_kernel("stat -e software/config=99/")?;
    mistyped.refused(1, &["cannot count `software/config=99/`"])?;
    ensure!(!mistyped.stderr.contains("too old"));
    Ok(())
}

pub fn too_many_metrics_are_refused() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let catalog = dir.path().join("chain.json");
    // Each metric of the chain refers to the next.
    let link = |n| format!(r#"{{"MetricName": "m{n}", "MetricExpr": "m{} + 1"}}"#, n + 1);
    let chain: Vec<_> = (0..20_000).map(link).collect();
    fs::write(&catalog, format!("[{}]", chain.join(",")))?;
    let listed = output(cgmeter("events list --catalog").arg(catalog))?;
    listed.refused(2, &["limit of 4096 metrics"])?;

    let settings = dir.path().join("many.toml");
    let metrics: Vec<_> = (0..45_000).map(|n| format!("m{n}=cs/{n}")).collect();
    fs::write(&settings, format!("metric = {metrics:?}"))?;
    let resolved = output(cgmeter("events resolve --config").arg(settings))?;
    resolved.refused(2, &["45000 metrics", "limit is 4096"])
}

pub fn a_closed_pipe_is_no_error() -> Result<()> {
    for args in ["doctor -e cs", "why / -e cs --duration 200ms", "events list", "completions bash"]
    {
        let (_, closed) = std::io::pipe()?;
        let ended = cgmeter(args).stdout(closed).output()?;
        ensure!(ended.status.success(), "{args}: {ended:?}");
    }
    Ok(())
}

pub fn the_programs_log_only_when_asked() -> Result<()> {
    let quiet = Agent::stat("-e cs")?;
    let verbose = Agent::stat("-e cs --log-level debug")?;
    let cgroup = Cgroup::fresh()?;
    let line = format!("cgroup {} has a row", rustix::fs::stat(&cgroup.dir)?.st_ino);
    verbose.stop()?.said_once(&[&line])?;
    ensure!(!quiet.stop()?.stderr.contains("has a row"));
    Ok(())
}

pub fn scanning_stacks_leaves_no_memory_behind() -> Result<()> {
    /// Loading the sampler takes about 6 MiB, and the code of a scan well under one.
    const MOST_KEPT_MIB: f64 = 3.0;
    let (receiver, scanning) = export("")?;
    let (_other_receiver, plain) = export("--no-closer-look")?;
    // The first scan comes within a second.
    receiver.endure(Mood::Accept, 8)?;
    let kept_mib = scanning.resident_mib()? - plain.resident_mib()?;
    println!("an agent that scans keeps {kept_mib:.1} MiB more");
    ensure!(kept_mib < MOST_KEPT_MIB);
    Ok(())
}

pub fn two_agents_agree_and_a_killed_one_leaves_nothing_in_the_kernel() -> Result<()> {
    let cgroup = Cgroup::fresh()?;
    let steal = Steal::start()?;
    let first = Agent::stat("-e cpu-clock")?;
    let second = Agent::stat("-e cpu-clock")?;
    let killed = Agent::stat("-e cpu-clock")?;
    // Each kind of BPF object has a key in `fdinfo`, and a command that opens one by its id.
    let kinds = [
        ("prog_id:", BPF_PROG_GET_FD_BY_ID),
        ("map_id:", BPF_MAP_GET_FD_BY_ID),
        ("link_id:", BPF_LINK_GET_FD_BY_ID),
    ];
    let mut objects = Vec::new();
    for (key, command) in kinds {
        let ids = killed.fdinfo(key)?;
        ensure!(ids.iter().any(|id| bpf_object_exists(command, *id as u32)), "no {key} was found");
        objects.extend(ids.into_iter().map(|id| (command, id as u32)));
    }
    killed.process.signal(Signal::KILL)?;
    burn(&cgroup, 300)?;
    wait_until("the killed agent's objects to go", || {
        Ok(!objects.iter().any(|&(command, id)| bpf_object_exists(command, id)))
    })?;
    for agent in [first, second] {
        check_cpu(agent.stop()?.rows()?.of(&cgroup.path).cpu_s(), &cgroup, &steal, 1)?;
    }
    Ok(())
}

fn bpf_object_exists(command: libc::c_int, id: u32) -> bool {
    let attr = [id, 0, 0];
    // SAFETY: these commands only read `attr`, and return a new descriptor, which is closed.
    unsafe {
        let fd = libc::syscall(libc::SYS_bpf, command, &raw const attr, size_of_val(&attr));
        fd >= 0 && libc::close(fd as libc::c_int) == 0
    }
}

pub fn descriptors_are_cpus_times_events_and_the_soft_limit_is_raised() -> Result<()> {
    let limited = |soft, hard| with_open_files(cgmeter("stat -e cs,faults,cpu-clock"), soft, hard);
    let agent = Agent::start(&mut limited(24, 4096))?;
    let top = Cgroup::fresh()?;
    let cgroups = (0..20).map(|n| top.child(n.to_string())).collect::<Result<Vec<_>>>()?;
    for cgroup in &cgroups {
        burn(cgroup, 1)?;
    }
    let counters =
        agent.descriptors()?.iter().filter(|target| target.contains("perf_event")).count();
    ensure!(counters == 3 * host::cpus()?, "{counters} counters are open");
    agent.stop()?;
    output(&mut limited(24, 48))?.refused(1, &["hard limit is 48", "ulimit -Hn"])
}

pub fn bad_settings_stop_the_start_and_are_named() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let path = dir.path().join("cgmeter.toml");
    let name = path.to_str().context("an odd path")?;
    let with_file = |text: &str| {
        fs::write(&path, text)?;
        output(cgmeter("run --config").arg(name))
    };
    with_file("\u{feff}# mine\r\nevent = ['cs']\r\nduration = '50ms'\r\n")?.succeeded()?;
    with_file("\n\nintervall = '1s'")?
        .refused(2, &["cgmeter.toml:3", "`intervall`", "`interval`"])?;
    with_file("\ninterval = 'soon'")?.refused(2, &["cgmeter.toml:2", "interval", "`soon`"])?;
    with_file("otlp-endpoint = 'ftp://127.0.0.1'")?
        .refused(2, &["cgmeter.toml:1", "otlp-endpoint"])?;
    with_file(&"#".repeat(2 << 20))?.refused(2, &["larger than 1 MiB"])?;
    for (args, words) in [
        ("run --otlp-endpoint http://[", &["--otlp-endpoint", "not a URL"][..]),
        (
            "run --otlp-certificate /no/such.pem",
            &["--otlp-certificate", "cannot read /no/such.pem"],
        ),
        (&format!("run --otlp-certificate {}", binary("load").display()), &["--otlp-certificate"]),
        ("run --listen nowhere", &["--listen", "`nowhere`"]),
        ("stat --overhead-budget 0", &["--overhead-budget", "`0`"]),
        ("stat -e cylces", &["`cylces`", "`cycles`"]),
        ("why web --since 5m", &["--since needs --from"]),
        ("top", &["needs a terminal"]),
    ] {
        output(&mut cgmeter(args))?.refused(2, words)?;
    }
    let bad_variable = output(cgmeter("run").env("CGMETER_INTERVAL", "-5"))?;
    bad_variable.refused(2, &["CGMETER_INTERVAL", "`-5`"])
}
