//! Vendors' own files and other tools' spellings. The inputs are of our own making.

use super::names::{check, error};
use super::own_files::server;
use super::*;

/// A machine with these files, and all of the folder `tables` as its catalogue.
fn machine(files: &[&str]) -> Result<Resolver> {
    let root = folder(files);
    let resolver = resolver_at(root.path(), None, &[root.path().join("tables")])?;
    // The other models' tables are read when first wanted, which must be before the folder goes.
    resolver.catalog.model_with("");
    Ok(resolver)
}

fn intel(tables: &[&str]) -> Result<Resolver> {
    let sysfs = [
        "CPUID=GenuineIntel-6-6A-6",
        "PMUS/cpu/type=4",
        "PMUS/cpu/format/event=config:0-7",
        "PMUS/cpu/format/umask=config:8-15",
        "PMUS/uncore_cha_0/type=20",
        "PMUS/uncore_cha_0/format/event=config:0-7",
        "PMUS/uncore_cha_0/format/umask=config:8-15,32-57",
        "PMUS/uncore_cha_0/format/ch_mask=config:58-60",
    ];
    machine(&[&sysfs, tables].concat())
}

#[test]
fn each_of_intel_s_fields_is_in_the_encoding_or_stops_the_event() {
    let host = intel(&[r#"tables/a.json={"Header": {"Version": "1"}, "Events": [
        {"EventName": "WIDE", "Unit": "CHA", "EventCode": "0x36", "UMask": "0x04", "UMaskExt": "0xC8"},
        {"EventName": "PORT", "Unit": "CHA", "EventCode": "1", "UMaskExt": "0x7", "PortMask": "1"},
        {"EventName": "OPCODE", "Unit": "CHA", "EventCode": "2", "Filter": "Filter1", "FILTER_VALUE": "9"},
        {"EventName": "CLOCK", "Unit": "CHA", "EventCode": "0", "UMask": "1", "Counter": "FIXED"},
        {"EventName": "FREE", "Unit": "CHA", "EventCode": "0", "CounterType": "FREERUN"},
        {"EventName": "NEW", "EventCode": "3", "UMask3": "0x10"},
        {"EventName": "OLD", "EventCode": "3", "UMask3": "0x00", "PEBS": "2", "Owner": "storage"}
    ]}"#])
    .unwrap();
    check(&host, "wide", &["uncore_cha_0 20 0xc800000436"]);
    check(&host, "port", &["uncore_cha_0 20 0x400000000000001"]);
    check(&host, "opcode", &["uncore_cha_0 20 0x2 0x900000000 0x0"]);
    check(&host, "clock", &["uncore_cha_0 20 0xff"]);
    check(&host, "old", &["cpu 4 0x3"]);
    assert!(error(&host, "free").contains("free-running"));
    assert!(error(&host, "new").contains("`UMask3`"));
}

#[test]
fn a_checkout_of_intel_s_files_is_a_tree() {
    let host = intel(&[
        "tables/mapfile.csv=Family-model,Version,Filename,EventType,Core Type,Native Model ID,Core Role Name
GenuineIntel-6-55-[01234],V1,/A/events/a_core.json,core,,,
GenuineIntel-6-6A,V1,/B/events/b_core.json,core,,,
GenuineIntel-6-6A,V1,/B/events/b_matrix.json,offcore,,,
GenuineIntel-6-6A,V1,/B/events/b_uncore.json,uncore,,,
GenuineIntel-6-6A,V1,/B/metrics/b_metrics.json,metrics,,,",
        r#"tables/A/events/a_core.json={"Events": [{"EventName": "OLD.ONE", "EventCode": "1"}]}"#,
        r#"tables/B/events/b_core.json={"Events": [{"EventName": "NEW.ONE", "EventCode": "2"}]}"#,
        r#"tables/B/events/b_uncore.json={"Events": [{"EventName": "BOX", "Unit": "CHA", "EventCode": "3"}]}"#,
        r#"tables/B/metrics/perf/b_metrics_perf.json=[{"MetricName": "twice", "MetricExpr": "2 * NEW.ONE"}]"#,
    ])
    .unwrap();
    check(&host, "new.one", &["cpu 4 0x2"]);
    check(&host, "box", &["uncore_cha_0 20 0x3"]);
    assert_eq!(error(&host, "old.one"), "this CPU lacks it, though `a_core.json` has it");
    let selection = host.choose("cs", "twice", &[]).unwrap();
    assert_close(selection.value_by_name("twice", &[("NEW.ONE", 4)]), 8.0, "twice");
}

#[test]
fn arm_s_file_is_for_its_own_core_alone() {
    let core = |midr: &str| {
        let files = [
            &format!("CPUID={midr}"),
            "PMUS/armv8_pmuv3_0/type=8",
            "PMUS/armv8_pmuv3_0/cpus=0",
            "PMUS/armv8_pmuv3_0/format/event=config:0-15",
            r#"tables/core.json={"product_configuration": {"part_num": "0xd0c"},
                "events": {"FILLS": {"code": "0x0017"}, "LOOKUPS": {"code": "0x0016", "title": "All"}},
                "metrics": {"fill_share": {"formula": "FILLS / LOOKUPS * 100", "units": "percent"}},
                "groups": {"metrics": {"Level2": {"metrics": ["fill_share"]}}}}"#,
        ];
        machine(&files).unwrap()
    };
    let own = core("0x00000000410fd0c0");
    check(&own, "fills", &["armv8_pmuv3_0 8 0x17"]);
    let selection = own.choose("cs", "Level2", &[]).unwrap();
    assert_close(
        selection.value_by_name("fill_share", &[("FILLS", 1), ("LOOKUPS", 4)]),
        25.0,
        "it",
    );
    assert_eq!(selection.metric("fill_share").unit, "percent");
    check(&core("unknown"), "fills", &["armv8_pmuv3_0 8 0x17"]);
    assert_eq!(error(&core("0x00000000410fd400"), "fills"), "this CPU lacks it");
}

#[test]
fn a_dialect_that_is_not_read_is_named() {
    for (text, dialect) in [
        (r#"{"Header": {}, "Metrics": []}"#, "Intel's perfmon metrics"),
        (r#"{"Header": {}, "Events": [{"MATRIX_REQUEST": "A"}]}"#, "off-core matrix"),
        (r#"{"_type": "Events", "events": [{"code": 1}]}"#, "Arm's older"),
        (r#"{"core": {"events": ["cycles"]}}"#, "cAdvisor"),
        (r#"[{"name": "a", "expression": "[b]"}]"#, "PerfSpect"),
        (r#"{"EventName": "a"}"#, "put it in a list"),
        (r#"{"counters": [1]}"#, "no table of perf's"),
    ] {
        let error = intel(&[&format!("tables/a.json={text}")]).err().unwrap().to_string();
        assert!(error.contains(dialect), "{error}");
    }
}

#[test]
fn a_list_that_perf_accepts_runs() {
    let list = "duration_time,faults:D,user_time,cpu/event=1,percore=1,name=a/,cpu/event=2,name=a/";
    let selection = server().choose(list, "", &[]).unwrap();
    assert_eq!(selection.event_names(), ["faults:D", "user_time", "a", "a'"]);
    assert!(selection.events[1].unavailable.is_some() && !selection.events[1].required);
    assert_close(selection.value_by_name("duration_time", &[]), 2e9, "duration_time");
}

#[test]
fn libpfm_s_spelling_resolves_or_gets_perf_s() {
    check(&server(), "WIDGETS:LOST:u", &["cpu 4 0x40112"]);
    assert!(error(&server(), "GADGETS:SOLD").starts_with("unknown event `GADGETS.SOLD`"));
}
