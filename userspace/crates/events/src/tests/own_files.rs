//! The main cases again, on a machine and a catalogue of our own making, so that they run without
//! the outside test data. Each encoding is worked out by hand from the formats below.

use super::names::{check, error};
use super::*;

const CATALOGUE: &str = r#"[
    {"EventName": "WIDGETS.MADE", "EventCode": "0x12", "UMask": "0x34", "CounterMask": "5"},
    {"EventName": "WIDGETS.LOST", "EventCode": "0x12", "UMask": "0x01", "EdgeDetect": "1"},
    {"EventName": "UNC_M_LINES", "EventCode": "0x4", "UMask": "0x3", "Unit": "iMC",
     "ScaleUnit": "64Bytes", "PerPkg": "1"},
    {"MetricName": "lost_share", "MetricExpr": "WIDGETS.LOST / WIDGETS.MADE", "ScaleUnit": "100%"}
]"#;

/// A Skylake server with two memory controllers, and that catalogue.
pub fn server() -> Resolver {
    let mut files = Vec::from(
        [
            "CPUID=GenuineIntel-6-55-4",
            "devices/system/cpu/smt/active=0",
            "PMUS/cpu/type=4",
            "PMUS/cpu/format/event=config:0-7",
            "PMUS/cpu/format/umask=config:8-15",
            "PMUS/cpu/format/edge=config:18",
            "PMUS/cpu/format/any=config:21",
            "PMUS/cpu/format/inv=config:23",
            "PMUS/cpu/format/cmask=config:24-31",
            "PMUS/cpu/format/ldlat=config1:0-15",
            "PMUS/cpu/events/mem-loads=event=0xcd,umask=0x1,ldlat=3",
        ]
        .map(String::from),
    );
    for number in 0..2 {
        let own = [
            &format!("type=2{number}"),
            "cpumask=0",
            "format/event=config:0-7",
            "format/umask=config:8-15",
        ];
        files.extend(own.map(|file| format!("PMUS/uncore_imc_{number}/{file}")));
    }
    files.push(format!("catalogue.json={CATALOGUE}"));
    let root = folder(&Vec::from_iter(files.iter().map(String::as_str)));
    resolver_at(root.path(), None, &[root.path().join("catalogue.json")]).unwrap()
}

#[test]
fn a_name_from_a_catalogue_or_from_sysfs_is_encoded_by_the_pmu_s_formats() {
    let server = server();
    for name in ["widgets.made", "cpu/event=0x12,umask=0x34,cmask=5/", "r5003412", "WIDGETS.MADE:u"]
    {
        check(&server, name, &["cpu 4 0x5003412"]);
    }
    check(&server, "widgets.lost", &["cpu 4 0x40112"]);
    check(&server, "widgets.made/cmask=1/", &["cpu 4 0x1003412"]);
    check(&server, "cpu/event=mem-loads,ldlat=9/", &["cpu 4 0x1cd 0x9 0x0"]);
}

#[test]
fn an_uncore_event_counts_on_every_box_for_the_package() {
    let server = server();
    check(&server, "unc_m_lines", &["uncore_imc_0 20 0x304", "uncore_imc_1 21 0x304"]);
    let lines = server.one("unc_m_lines").unwrap();
    assert_eq!((lines.scope, lines.scale, &*lines.unit), (Scope::Package, 64.0, "Bytes"));
}

#[test]
fn a_catalogue_s_metric_brings_its_events_and_keeps_its_scale() {
    let selection = server().choose("cs", "lost_share", &[]).unwrap();
    let counts = [("WIDGETS.LOST", 1), ("WIDGETS.MADE", 8)];
    assert_close(selection.value_by_name("lost_share", &counts), 12.5, "lost_share");
}

#[test]
fn a_mistaken_name_gets_a_suggestion() {
    let server = server();
    assert!(error(&server, "widgets.mode").ends_with("did you mean `WIDGETS.MADE`?"));
    assert!(error(&server, "lost_share").ends_with("it is a metric, so use -M"));
}

#[test]
fn level_1_of_the_top_down_method_shares_out_the_slots() {
    let selection = server().choose("cs", "", &[Preset::Topdown]).unwrap();
    // A thousand cycles have four thousand slots.
    let counts = [
        ("cpu_clk_unhalted.thread", 1000),
        ("idq_uops_not_delivered.core", 400),
        ("uops_issued.any", 2200),
        ("uops_retired.retire_slots", 2000),
        ("int_misc.recovery_cycles", 50),
    ];
    let shares = [
        ("frontend_bound", 0.1),
        ("bad_speculation", 0.1),
        ("retiring", 0.5),
        ("backend_bound", 0.3),
    ];
    for (name, share) in shares {
        assert_close(selection.value_by_name(name, &counts), share, name);
    }
}

#[test]
fn a_hybrid_cpu_counts_a_generic_event_on_each_kind_of_core() {
    let pmus = ["cpu_core/type=4", "cpu_core/cpus=0-1", "cpu_atom/type=10", "cpu_atom/cpus=2-3"];
    let root = folder(&pmus.map(|file| format!("PMUS/{file}")).each_ref().map(String::as_str));
    let hybrid = resolver_at(root.path(), None, &[]).unwrap();
    // The PMU's type goes in the upper half.
    check(&hybrid, "instructions", &["cpu_atom 0 0xa00000001", "cpu_core 0 0x400000001"]);
}
