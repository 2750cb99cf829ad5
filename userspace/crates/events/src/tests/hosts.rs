//! Machines whose PMUs are not what their names suggest, and inputs that would take too long.

use super::*;

#[test]
fn arm_s_kinds_of_core_each_take_the_plain_generic_event() {
    let root = folder(&[
        "PMUS/armv8_cortex_a55/type=8",
        "PMUS/armv8_cortex_a55/cpus=0-3",
        "PMUS/armv8_cortex_a76/type=9",
        "PMUS/armv8_cortex_a76/cpus=4-7",
    ]);
    let instructions = resolver_at(root.path(), None, &[]).unwrap().one("instructions").unwrap();
    for (cpu, pmu) in [(0, "armv8_cortex_a55"), (7, "armv8_cortex_a76")] {
        let counter = instructions.on(cpu).unwrap();
        assert_eq!((&*counter.pmu, counter.encoding), (pmu, Encoding::INSTRUCTIONS));
    }
}

#[test]
fn in_a_vm_level_1_needs_neither_slots_nor_the_sibling_s_events() {
    let root = folder(&[
        "devices/system/cpu/smt/active=1",
        "PMUS/cpu/type=4",
        "PMUS/cpu/format/event=config:0-7",
        "PMUS/cpu/format/umask=config:8-15",
        "PMUS/cpu/events/slots=event=0x00,umask=0x4",
        "PMUS/cpu/events/topdown-retiring=event=0x00,umask=0x80",
        "PMUS/cpu/events/topdown-bad-spec=event=0x00,umask=0x81",
        "PMUS/cpu/events/topdown-fe-bound=event=0x00,umask=0x82",
        "PMUS/cpu/events/topdown-be-bound=event=0x00,umask=0x83",
    ]);
    let needs = |cpuid: &str, is_guest, event| {
        let host = CpuIdentity { cpuid: Some(cpuid.to_owned()), is_guest, tsc_hz: None };
        let machine = Machine::read(root.path(), None, host).unwrap();
        let level_1 = "frontend_bound,bad_speculation,retiring,backend_bound";
        let selection =
            Resolver::new(machine, Catalog::default()).choose("cs", level_1, &[]).unwrap();
        assert_eq!(selection.unavailable_metrics(), []);
        selection.event_names().contains(&event)
    };
    for (cpuid, event) in
        [("GenuineIntel-6-6A-6", "slots"), ("GenuineIntel-6-55-4", "int_misc.recovery_cycles_any")]
    {
        assert_eq!([false, true].map(|is_guest| needs(cpuid, is_guest, event)), [true, false]);
    }
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn an_event_is_inevitable_under_any_of_its_names() {
    let resolver = resolver("icelakex", &[]);
    let always_occurs = |name| resolver.one(name).unwrap().always_occurs;
    let common = ["cycles:u", "llc-misses", "L1-dcache-loads", "uops_issued.any", "r19c", "slots"];
    assert_eq!(common.map(always_occurs), [true; 6]);
    let rare =
        ["cycles:G", "node-loads", "fp_arith_inst_retired.256b_packed_single", "tx-abort", "cs"];
    assert_eq!(rare.map(always_occurs), [false; 5]);
}

/// What listing a catalogue of `count` metrics says, where each is `expression` of the one before.
fn list(count: usize, expression: fn(String) -> String) -> Result<usize, String> {
    let metric = |n: usize| {
        let before = if n.is_multiple_of(15) { "cs".to_owned() } else { format!("m{}", n - 1) };
        format!(r#"{{"MetricName": "m{n}", "MetricExpr": "{}"}}"#, expression(before))
    };
    let dir = folder(&[&format!("m.json=[{}]", Vec::from_iter((0..count).map(metric)).join(","))]);
    let resolver = resolver_at(dir.path(), None, &[dir.path().join("m.json")]);
    let listed = resolver.map_err(|err| format!("{err:#}"))?.list(&|name, _| name.starts_with('m'));
    Ok(listed.map_err(|err| err.to_string())?.len())
}

#[test]
fn too_many_metrics_or_operands_are_refused() {
    assert!(list(300, |before| before + " + 1").unwrap() >= 300);
    let error = list(20_000, |before| before + " + 1").unwrap_err();
    assert!(error.ends_with("more than the limit of 4096 metrics"), "{error}");
    let error = list(4_000, |before| format!("{before} + {before}")).unwrap_err();
    assert!(error.ends_with("operands"), "{error}");

    let own = Vec::from_iter((0..45_000).map(|n| format!("m{n}=cs"))).join(",");
    let error = Resolver::default().choose("cs", &own, &[]).err().unwrap();
    assert_eq!(error, "--metric: there are 45000 metrics, and the limit is 4096");
}
