//! Declares each column of the profile once: its name, unit, source and formula. The CSV,
//! the file beside it and `doctor` all derive from here.

use cgmeter_events::{Preset, Selection};
use cgmeter_model::Field::{self, *};
use cgmeter_model::{Interval, Row, Schema, Usage, UsualEvent, seconds};
use serde::Serialize;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

#[derive(Clone, Serialize)]
pub struct ProfileColumn {
    pub name: String,
    pub unit: String,
    pub source: String,
    pub formula: String,
    #[serde(skip)]
    pub calc: Calc,
}

/// How a column's value is calculated. A position is `None` if the schema lacks that event or metric.
#[derive(Clone, Copy)]
pub enum Calc {
    /// A function of the scheduler's figures and the interval's length in nanoseconds.
    Scheduler(fn(&Usage, u64) -> Option<f64>),
    /// A field, divided by the size of the column's unit.
    Field(Field, u64),
    /// The first field, a total, divided by the second, a count.
    Mean(Field, Field),
    /// The event at this position in the schema, divided by the size of the column's unit.
    Event(Option<usize>, u64),
    Coverage(Option<usize>),
    Metric(Option<usize>),
}

fn declare(name: &str, unit: &str, source: &str, formula: &str, calc: Calc) -> ProfileColumn {
    ProfileColumn {
        name: name.to_owned(),
        unit: unit.to_owned(),
        source: source.to_owned(),
        formula: formula.to_owned(),
        calc,
    }
}

impl ProfileColumn {
    pub fn value(&self, interval: &Interval, row: &Row) -> Option<f64> {
        let usage = &row.usage;
        match self.calc {
            Calc::Scheduler(calculate) => calculate(usage, row.span.ns()),
            Calc::Field(field, unit) => ratio(usage.get(field)?, unit),
            Calc::Mean(total, count) => ratio(usage.get(total)?, usage.get(count)?),
            // A workload that never ran had no events, so it gets zero if the counter works.
            Calc::Event(index, _) if usage.cpu_ns() == 0 => {
                interval.health.counting.get(index?)?.then_some(0.0)
            }
            Calc::Event(index, unit) => ratio(usage.event(index?)?.count, unit),
            Calc::Coverage(index) => Some(usage.coverage(usage.event(index?)?)),
            Calc::Metric(index) => row.metric(&interval.schema, index?),
        }
    }
}

fn ratio(numerator: u64, denominator: u64) -> Option<f64> {
    (denominator != 0).then(|| numerator as f64 / denominator as f64)
}

/// The 103 columns, in the order that research on interference between VMs lists them.
pub fn profile(schema: &Schema) -> Vec<ProfileColumn> {
    let preset = Preset::VmProfile;
    let mut columns = [processor(schema), tasks(), memory(), network(), disks()].concat();
    columns.extend(preset.events().iter().map(|name| event(schema, name)));
    columns.extend(preset.metrics().iter().map(|name| metric(schema, name)));
    columns
}

/// The events and metrics that were named besides the preset.
pub fn named(schema: &Schema, selection: &Selection) -> Vec<ProfileColumn> {
    let preset = Preset::VmProfile;
    let events = selection.events.iter().filter(|event| event.required).map(|event| &*event.name);
    let events = events.filter(|name| !preset.events().contains(name));
    let metrics = schema.metrics.iter().map(|metric| &*metric.name);
    let metrics = metrics.filter(|name| !preset.metrics().contains(name));
    let metrics = metrics.filter(|name| !["ipc", "mpki"].contains(name));
    events.map(|name| event(schema, name)).chain(metrics.map(|name| metric(schema, name))).collect()
}

/// A coverage column for each event that `columns` show. The one for `llc-misses` is always there
/// and always last, and `cache-misses` has one even if it is not shown. That keeps the header the
/// same on every CPU.
pub fn coverage(schema: &Schema, columns: &[ProfileColumn]) -> Vec<ProfileColumn> {
    let mut indices = Vec::from_iter(schema.position(UsualEvent::CacheMisses));
    for column in columns {
        if let Calc::Event(Some(index), _) = column.calc {
            indices.retain(|other| *other != index);
            indices.push(index);
        }
    }
    let column = |name: &str, index| {
        let formula = "CPU time in which the event was counted / CPU time";
        declare(&format!("{name}_coverage"), "fraction", "pmu", formula, Calc::Coverage(index))
    };
    let llc_misses = UsualEvent::LlcMisses.to_string();
    let mut coverage = Vec::new();
    for index in indices {
        let name = &schema.events[index].name;
        if *name != llc_misses {
            coverage.push(column(name, Some(index)));
        }
    }
    coverage.push(column(&llc_misses, schema.position(UsualEvent::LlcMisses)));
    coverage
}

pub fn pressure() -> Vec<ProfileColumn> {
    let column = |name, line: &str, file: &str, field| {
        let formula = format!("Δ total of `{line}` in {file}");
        declare(name, "ns", "cgroup", &formula, Calc::Field(field, 1))
    };
    vec![
        column("PsiCpuSome(ns)", "some", "cpu.pressure", CpuSomeNs),
        column("PsiCpuFull(ns)", "full", "cpu.pressure", CpuFullNs),
        column("PsiMemorySome(ns)", "some", "memory.pressure", MemorySomeNs),
        column("PsiMemoryFull(ns)", "full", "memory.pressure", MemoryFullNs),
        column("PsiIoSome(ns)", "some", "io.pressure", IoSomeNs),
        column("PsiIoFull(ns)", "full", "io.pressure", IoFullNs),
    ]
}

fn event(schema: &Schema, name: &str) -> ProfileColumn {
    let index = schema.events.iter().position(|event| event.name == name);
    declare(name, "events", "pmu", &format!("Δ {name} / coverage"), Calc::Event(index, 1))
}

fn metric(schema: &Schema, name: &str) -> ProfileColumn {
    let index = schema.metrics.iter().position(|metric| metric.name == name);
    let metric = index.map(|index| &schema.metrics[index]);
    let (unit, formula) =
        metric.map(|metric| (&*metric.unit, &*metric.formula)).unwrap_or_default();
    declare(name, unit, "pmu", formula, Calc::Metric(index))
}

fn processor(schema: &Schema) -> Vec<ProfileColumn> {
    let thousands = |name, event: UsualEvent| {
        let calc = Calc::Event(schema.position(event), 1000);
        declare(name, "1000 events", "pmu", &format!("Δ {event} / coverage / 1000"), calc)
    };
    let resctrl = |name, unit, formula, calc| declare(name, unit, "resctrl", formula, calc);
    let load =
        Calc::Scheduler(|usage, interval_ns| Some(100.0 * ratio(usage.cpu_ns(), interval_ns)?));
    let time = Calc::Scheduler(|usage, _| Some(usage.cpu_ns() as f64));
    let remote = "Δ mbm_total_bytes − Δ mbm_local_bytes";
    vec![
        declare("CPULoad(%)", "% of one CPU", "scheduler", "100 × CPUTime / interval", load),
        declare("CPUTime", "ns", "scheduler", "time on a CPU, summed over tasks", time),
        resctrl("LBW(MB)", "MiB", "Δ mbm_local_bytes", Calc::Field(LocalMemoryBytes, MIB)),
        resctrl("RBW(MB)", "MiB", remote, Calc::Field(RemoteMemoryBytes, MIB)),
        thousands("LLCMiss(K)", UsualEvent::LlcMisses),
        resctrl("LLCOccupancy(KB)", "KiB", "llc_occupancy", Calc::Field(LlcBytes, KIB)),
        thousands("Instructions(K)", UsualEvent::Instructions),
        thousands("Cycles(K)", UsualEvent::Cycles),
        ProfileColumn {
            name: "IPC".to_owned(),
            unit: "instructions/cycle".to_owned(),
            ..metric(schema, "ipc")
        },
    ]
}

fn tasks() -> Vec<ProfileColumn> {
    let count = |name: &str, member: &str, field| {
        declare(name, "count", "tasks", &format!("Δ {member}"), Calc::Field(field, 1))
    };
    let per_run = |name, total, field| {
        let formula = format!("Δ {total} / DeltaCpuCount");
        declare(name, "ns", "tasks", &formula, Calc::Mean(field, Runs))
    };
    let wait = Calc::Scheduler(|usage, _| ratio(usage.get(FinishedWaitNs)?, usage.wait_count()));
    let mut columns = vec![
        count("DeltaCpuCount", "sched_info.pcount", Runs),
        declare("AvgCpuDelay(ns)", "ns", "scheduler", "Δ run_delay / waits that ended", wait),
        per_run("AvgCpuReal(ns)", "(utime + stime)", RealNs),
        per_run("AvgCpuVirtual(ns)", "sum_exec_runtime", VirtualNs),
    ];
    for (name, prefix, delays, total) in [
        ("Io", "blkio", IoDelays, IoDelayNs),
        ("Swap", "swapin", SwapDelays, SwapDelayNs),
        ("Reclaim", "freepages", ReclaimDelays, ReclaimDelayNs),
    ] {
        let mean_name = format!("Avg{name}Delay(ns)");
        let formula = format!("Δ {prefix}_delay / Δ {prefix}_count");
        columns.push(count(&format!("Delta{name}Count"), &format!("{prefix}_count"), delays));
        columns.push(declare(&mean_name, "ns", "tasks", &formula, Calc::Mean(total, delays)));
    }
    let mut rate = |name, formula, calculate| {
        columns.push(declare(name, "1/s", "scheduler", formula, Calc::Scheduler(calculate)));
    };
    rate("AvgCtxSwitchVoluntary", "Δ nvcsw / interval", |usage, interval_ns| {
        Some(usage.get(VoluntarySwitches)? as f64 / seconds(interval_ns))
    });
    rate("AvgCtxSwitchNonvoluntary", "Δ nivcsw / interval", |usage, interval_ns| {
        Some(usage.get(InvoluntarySwitches)? as f64 / seconds(interval_ns))
    });
    columns
}

/// Declares a column that has a second formula for a libvirt VM, in the names of `virsh domstats`.
fn host_or_guest(
    name: &str,
    unit: &str,
    source: &str,
    [host, guest]: [&str; 2],
    calc: Calc,
) -> ProfileColumn {
    let source = format!("{source}; for a libvirt VM, libvirt");
    declare(name, unit, &source, &format!("{host}; for a libvirt VM, {guest}"), calc)
}

fn memory() -> Vec<ProfileColumn> {
    let size = |name, formulas, field| {
        host_or_guest(name, "KiB", "cgroup", formulas, Calc::Field(field, KIB))
    };
    // The published names say KB, but these are counts.
    let faults = |name, formulas, field| {
        host_or_guest(name, "faults", "cgroup", formulas, Calc::Field(field, 1))
    };
    let limit = "stand-in: memory.max";
    vec![
        declare("MemRSS(KB)", "KiB", "cgroup", "anon + file_mapped", Calc::Field(RssBytes, KIB)),
        size("MemActual(KB)", [limit, "balloon.current"], ActualBytes),
        size("MemAvailable(KB)", [limit, "balloon.available"], AvailableBytes),
        size(
            "MemUnused(KB)",
            ["stand-in: memory.max − memory.current", "balloon.unused"],
            UnusedBytes,
        ),
        size("MemSwapIn(KB)", ["Δ pswpin", "Δ balloon.swap_in"], SwapInBytes),
        size("MemSwapOut(KB)", ["Δ pswpout", "Δ balloon.swap_out"], SwapOutBytes),
        faults("MemMajorFault(KB)", ["Δ pgmajfault", "Δ balloon.major_fault"], MajorFaults),
        faults(
            "MemMinorFault(KB)",
            ["Δ (pgfault − pgmajfault)", "Δ balloon.minor_fault"],
            MinorFaults,
        ),
    ]
}

/// The columns of `/proc/net/dev`, in its order.
fn network() -> Vec<ProfileColumn> {
    let received = ["bytes", "packets", "errs", "drop", "fifo", "frame", "compressed", "multicast"];
    let sent = ["bytes", "packets", "errs", "drop", "fifo", "colls", "carrier", "compressed"];
    let (received_fields, sent_fields) = Field::NETWORK.split_at(received.len());
    let mut columns = Vec::new();
    for (letter, direction, names, fields) in
        [("R", "receive", received, received_fields), ("T", "transmit", sent, sent_fields)]
    {
        for (name, field) in names.into_iter().zip(fields) {
            let unit = if name == "bytes" { "bytes" } else { "packets" };
            let formula = format!(
                "Δ {direction} {name} in net/dev; for a VM, its taps', seen from the guest"
            );
            let calc = Calc::Field(*field, 1);
            columns.push(declare(&format!("{letter}({name})"), unit, "network", &formula, calc));
        }
    }
    columns
}

fn disks() -> Vec<ProfileColumn> {
    let disk = |name, unit, source, host, guest, field| {
        host_or_guest(
            name,
            unit,
            source,
            [host, &format!("Δ block.*.{guest}")],
            Calc::Field(field, 1),
        )
    };
    let count_source = "cgroup, or else block";
    let time_formula = "sum of completion − start";
    vec![
        disk("BlkR(reqs)", "requests", count_source, "Δ rios", "rd.reqs", Reads),
        disk("BlkR(bytes)", "bytes", count_source, "Δ rbytes", "rd.bytes", ReadBytes),
        disk("BlkR(ns)", "ns", "block", time_formula, "rd.times", ReadNs),
        disk("BlkW(reqs)", "requests", count_source, "Δ wios", "wr.reqs", Writes),
        disk("BlkW(bytes)", "bytes", count_source, "Δ wbytes", "wr.bytes", WriteBytes),
        disk("BlkW(ns)", "ns", "block", time_formula, "wr.times", WriteNs),
        disk(
            "BlkFlush(reqs)",
            "requests",
            "block",
            "requests with REQ_PREFLUSH",
            "fl.reqs",
            Flushes,
        ),
        disk("BlkFlush(ns)", "ns", "block", time_formula, "fl.times", FlushNs),
    ]
}
