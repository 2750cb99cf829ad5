//! Events by name, on made-up sysfs roots. Each PMU in them has the software PMU's type, so that
//! `cpu-clock` stands in for uncore boxes and hybrid cores.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use cgmeter_tests::agent::{Agent, PublicCopy, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::load::Process;
use cgmeter_tests::receiver::{Protocol, Receiver};
use cgmeter_tests::scenarios::json_lines;
use cgmeter_tests::task_clock::TaskClock;
use cgmeter_tests::{close, close_or_off, host};
use rustix::thread::CapabilitySet;
use serde_json::json;
use tempfile::TempDir;

/// A sysfs root with these files, each given as `path=contents`. `LAST` stands for the last CPU,
/// and `PMUS` for the folder of the PMUs.
fn sysfs(files: &[&str]) -> Result<TempDir> {
    let root = tempfile::tempdir()?;
    let last_cpu = host::last_cpu()?.to_string();
    fs::set_permissions(&root, fs::Permissions::from_mode(0o755))?;
    for file in files {
        let file = file.replace("PMUS", "bus/event_source/devices").replace("LAST", &last_cpu);
        let (path, contents) = file.split_once('=').context("no contents")?;
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        fs::write(path, contents)?;
    }
    Ok(root)
}

/// A sysfs root with two packages. Each has two link boxes, and an energy meter that shows 3 W.
fn two_packages() -> Result<TempDir> {
    sysfs(&[
        "devices/system/cpu/online=0-LAST",
        "devices/system/cpu/cpuLAST/topology/physical_package_id=1",
        "PMUS/uncore_qpi_0/type=1",
        "PMUS/uncore_qpi_0/cpumask=0,LAST",
        "PMUS/uncore_qpi_1/type=1",
        "PMUS/uncore_qpi_1/cpumask=0,LAST",
        "PMUS/power/type=1",
        "PMUS/power/cpumask=0,LAST",
        "PMUS/power/format/event=config:0-7",
        "PMUS/power/events/energy-pkg=event=0",
        "PMUS/power/events/energy-pkg.scale=3e-9",
        "PMUS/power/events/energy-pkg.unit=Joules",
        r#"links.json=[
            {"EventName": "FLITS", "Unit": "QPI LL", "PerPkg": "1", "ScaleUnit": "8Bytes"},
            {"EventName": "BUSY", "Unit": "QPI LL", "MetricExpr": "BUSY / duration_time / 1e7"}
        ]"#,
    ])
}

fn package_flags(root: &TempDir) -> String {
    let root = root.path().display();
    format!(
        "--sysfs-root {root} --catalog {root}/links.json -e cs,FLITS,BUSY,power/energy-pkg/ \
         -M watts=power@energy-pkg@/duration_time"
    )
}

/// The packages are read a moment before the interval ends. This allows for a busy machine, on
/// which that moment is long.
const LATE_PERCENT: f64 = 5.0;

pub fn package_events_are_summed_over_boxes_and_charged_to_nobody() -> Result<()> {
    let root = two_packages()?;
    let stat = |flags| {
        output(&mut cgmeter(&format!("stat {flags} {}", package_flags(&root))))?.succeeded()
    };
    let rows = json_lines(&stat("--duration 2s --format json")?.stdout)?;
    let (packages, others): (Vec<_>, Vec<_>) =
        rows.iter().partition(|row| row["kind"] == "package");
    ensure!(packages.iter().map(|row| &row["name"]).eq(&[json!("package-0"), json!("package-1")]));
    for row in packages {
        let number = |path| row.pointer(path).and_then(|value| value.as_f64()).context(path);
        let seconds = number("/interval_s")?;
        // Each of two boxes counts nanoseconds, at 8 bytes for each.
        close("bytes", number("/events/FLITS/count")?, 2.0 * 8e9 * seconds, LATE_PERCENT)?;
        close("watts", number("/metrics/watts")?, 3.0, LATE_PERCENT)?;
        close("an attached metric", number("/metrics/BUSY")?, 200.0, LATE_PERCENT)?;
        close("coverage", number("/events/FLITS/coverage")?, 1.0, 0.0)?;
        ensure!(row["events"]["FLITS"]["unit"] == "Bytes" && row["cgroup"].is_null(), "{row}");
    }
    for row in others {
        let names = row["events"].as_object().context("no events")?.keys();
        ensure!(names.eq(["cs"]) && row["metrics"] == json!({}), "{row}");
    }

    let table = stat("--duration 50ms")?.stdout;
    ensure!(
        table.contains("[package-1]") && table.contains("Joules  power/energy-pkg/"),
        "{table}"
    );
    let csv = stat("--duration 50ms --format csv")?.stdout;
    let mut csv = csv::Reader::from_reader(csv.as_bytes());
    let headings = csv.headers()?.clone();
    let last_row = csv.records().last().context("no rows")??;
    let mut filled = Vec::new();
    for (heading, cell) in headings.iter().zip(&last_row) {
        if !cell.is_empty() && !heading.ends_with("_coverage") {
            filled.push(heading);
        }
    }
    let filled = filled.join(" ");
    ensure!(
        filled == "time name kind interval_s FLITS BUSY power/energy-pkg/ BUSY_metric watts",
        filled
    );
    Ok(())
}

pub fn each_package_is_a_resource_with_its_own_units() -> Result<()> {
    let root = two_packages()?;
    let receiver = Receiver::start(Protocol::Http)?;
    let flags =
        format!("run --interval 1s --duration 2s {} {}", package_flags(&root), receiver.flags());
    output(&mut cgmeter(&flags))?.succeeded()?;
    let store = &receiver.state().store;
    let resources = store.resources.values();
    let (packages, others): (Vec<_>, Vec<_>) =
        resources.partition(|resource| resource.get("cgmeter.workload.kind") == "package");
    ensure!(packages.len() == 2, "{} packages", packages.len());
    for package in packages {
        let total = |series: &str| package.total(&format!("cgmeter.host.{series}"));
        let seconds = total("perf.counted.time{FLITS}");
        close("joules", total("package.energy{power/energy-pkg/}"), 3.0 * seconds, LATE_PERCENT)?;
        close("bytes", total("package.traffic{FLITS}"), 16e9 * seconds, LATE_PERCENT)?;
        close("ticks", total("package.events{BUSY}"), 2e9 * seconds, LATE_PERCENT)?;
        let watts =
            package.samples("cgmeter.host.perf.metric{watts}").first().context("no watts")?;
        close("watts", watts.value, 3.0, 2.0 * LATE_PERCENT)?;
        ensure!(package.samples("cgmeter.host.cpu.time").is_empty(), "a package has CPU time");
    }
    let is_package_series =
        |name: &String| name.contains("FLITS") && !name.starts_with("cgmeter.agent.");
    for other in others {
        ensure!(
            !other.series.keys().any(is_package_series),
            "a package's event is charged to another resource"
        );
    }
    ensure!(store.health("event.up{FLITS}") == Some(1.0), "the event is reported down");
    store.check()
}

pub fn an_event_of_one_kind_of_core_is_not_extrapolated_to_the_other() -> Result<()> {
    let root = sysfs(&[
        "PMUS/cpu_core/type=1",
        "PMUS/cpu_core/cpus=0",
        "PMUS/cpu_core/events/ticks=config=0",
        "PMUS/cpu_atom/type=1",
        "PMUS/cpu_atom/cpus=1-LAST",
        "PMUS/cpu_atom/events/ticks=config=1",
    ])?;
    let top = Cgroup::fresh()?;
    let last_cpu = host::last_cpu()?;
    let both = top.child("both")?;
    let small = top.child("small")?;
    let agent =
        Agent::stat(&format!("--sysfs-root {} -e ticks,cpu_core/ticks/", root.path().display()))?;
    let steal = host::Steal::start()?;
    let task_clock = TaskClock::of_new_children()?;
    Process::load(&both, "burn 200000 --cpu 0")?.finish()?;
    Process::load(&both, &format!("burn 600000 --cpu {last_cpu}"))?.finish()?;
    let on_cpu_s = task_clock.seconds()?;
    // This load moves to `small` only once it is pinned, so that it never runs on a big core there.
    let spin = Process::load(&top, &format!("spin --cpu {last_cpu}"))?;
    top.wait_for_cpu(0.9)?;
    small.write("cgroup.procs", spin.pid())?;
    small.wait_for_cpu(0.05)?;
    let rows = agent.stop()?.rows()?;

    let both = rows.of(&both.path);
    let small = rows.of(&small.path);
    close("on both kinds", both.count("ticks") / 1e9, on_cpu_s, 2.0)?;
    let coverage = both.0[0].event("cpu_core/ticks/").context("absent")?.coverage;
    close("on big cores", both.count("cpu_core/ticks/") / 1e9, coverage * on_cpu_s, 2.0)?;
    // Each load also runs for a moment before it is pinned.
    close_or_off("its coverage", coverage, 0.25, 20.0, steal.seconds()? / both.cpu_s())?;
    ensure!(
        small.count("ticks") > 0.0 && small.0[0].event("cpu_core/ticks/").is_none(),
        "{:?}",
        small.0
    );
    Ok(())
}

pub fn anyone_can_list_and_resolve_and_a_bad_name_spoils_only_the_status() -> Result<()> {
    let root = two_packages()?;
    let copy = PublicCopy::new()?;
    let events = |args: &str| {
        let mut command = copy.as_nobody(&format!("events {args}"), CapabilitySet::empty());
        command
            .env("CGMETER_SYSFS_ROOT", root.path())
            .env("CGMETER_CATALOG", root.path().join("links.json"));
        output(&mut command)
    };
    let resolved = events("resolve --format json cylces cs flits")?;
    resolved.refused(1, &["unknown event `cylces`", "did you mean `cycles`?"])?;
    let first = r#"{"event":"cs","pmu":"software","type":1,"config":"0x3","config1":"0x0","config2":"0x0","scope":"cpu"}"#;
    ensure!(resolved.stdout.lines().next() == Some(first), "{}", resolved.stdout);
    let boxes = json_lines(&resolved.stdout)?.split_off(1);
    ensure!(boxes.len() == 2 && boxes.iter().all(|line| line["scope"] == "package"), "{boxes:?}");

    let listed = json_lines(&events("list --format json UNALIGNED*kernel")?.succeeded()?.stdout)?;
    ensure!(listed.len() == 1 && listed[0]["name"] == "alignment-faults", "{listed:?}");
    let plan = events("resolve --plan cs flits -M cpi")?.succeeded()?.stdout;
    let with_single_spaces = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let plan: Vec<_> = plan.lines().skip(1).map(with_single_spaces).collect();
    ensure!(
        plan == ["cpu 1 assumed cycles, instructions, cs", "package - polled flits"],
        "{plan:?}"
    );

    fs::write(root.path().join("links.json"), "[\n{\"EventName\": }]")?;
    events("list")?.refused(2, &["links.json:2: expected value"])
}
