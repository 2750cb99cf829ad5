//! What names resolve to.

use std::collections::{BTreeMap, BTreeSet};

use cgmeter_testing::data;

use super::*;

/// Each counter as a row of the tables of encodings, without the name.
fn rows(event: &Event) -> Vec<String> {
    let row = |Counter { pmu, encoding: Encoding { pmu_type, config, .. }, .. }: &Counter| {
        format!("{pmu}\t{pmu_type}\t{:#x}\t{:#x}\t{:#x}", config[0], config[1], config[2])
    };
    event.counters.iter().map(row).collect()
}

pub fn check(resolver: &Resolver, name: &str, expected: &[&str]) {
    let rows = rows(&resolver.one(name).unwrap());
    let rows: Vec<_> =
        rows.iter().map(|row| row.replace("\t0x0\t0x0", "").replace('\t', " ")).collect();
    assert_eq!(rows, expected, "{name}");
}

pub fn error(resolver: &Resolver, name: &str) -> String {
    resolver.one(name).map_or_else(|err| err.to_string(), |event| event.unavailable.unwrap())
}

fn files_below(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_below(&path, extension));
        } else if path.extension().is_some_and(|found| found == extension) {
            files.push(path);
        }
    }
    files
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn every_name_encodes_as_perf_does_and_on_the_same_pmus() {
    let tree = tree();
    let tables = data_path("encodings");
    let mut checked = 0;
    for table in files_below(&tables, "tsv") {
        let resolver = match table.file_stem().unwrap().to_str().unwrap() {
            "generic" => Resolver::default(),
            model => resolver(model, std::slice::from_ref(&tree)),
        };
        let text = fs::read_to_string(&table).unwrap();
        let mut expected = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, row) in text.lines().skip(1).map(|line| line.split_once('\t').unwrap()) {
            expected.entry(name).or_default().insert(row.to_owned());
            checked += 1;
        }
        for (name, expected) in expected {
            let event = resolver.one(name).unwrap();
            assert_eq!(
                BTreeSet::from_iter(rows(&event)),
                expected,
                "{}: {event:?}",
                table.display()
            );
        }
    }
    assert_eq!(checked, 5003);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn every_file_of_perf_s_tree_and_every_counter_file_loads() {
    let tree = tree();
    let s390 = unpacked("s390-ctr");
    let load =
        |file: &PathBuf| Catalog::load(std::slice::from_ref(file), &Machine::default()).unwrap();
    let mut expressions = 0;
    for file in files_below(&tree, "json") {
        let catalog = load(&file);
        // An independent reading, to show that loading passes over nothing.
        let entries: serde_json::Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        for entry in entries.as_array().into_iter().flatten() {
            let text = |field: &str| entry[field].as_str().map(str::to_lowercase);
            let event = text("EventName").filter(|_| text("LegacyConfigCode").is_none());
            assert!(event.is_none_or(|name| catalog.events.contains_key(&name)), "{entry}");
            if let Some(expression) = entry["MetricExpr"].as_str() {
                expr::parse(expression, &|_| false).unwrap();
                let name = text("MetricName").or(text("ArchStdEvent")).or(text("EventName"));
                assert!(catalog.metrics.contains_key(&name.unwrap()), "{entry}");
                expressions += 1;
            }
        }
    }
    assert_eq!(expressions, 7759);

    let counter_files = files_below(&s390, "ctr");
    for file in &counter_files {
        let records = fs::read_to_string(file).unwrap().matches("Name:").count();
        assert_eq!(load(file).events.values().flatten().count(), records, "{}", file.display());
    }
    assert_eq!(counter_files.len(), 17);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn the_generic_preset_is_the_31_events_of_the_charts() {
    let table = data("encodings/generic.tsv");
    let resolver = Resolver::default();
    let selection = resolver.choose("instructions", "", &[Preset::Generic]).unwrap();
    let lines = selection.events.iter().map(|event| format!("{}\t{}", event.name, rows(event)[0]));
    assert_eq!(lines.collect::<BTreeSet<_>>(), table.lines().skip(1).map(String::from).collect());
    let counts = [("instructions", 30), ("cpu-cycles", 20)];
    assert_eq!(selection.value_by_name("ipc", &counts), Some(1.5));
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn power7_s_names_need_nothing_but_sysfs() {
    let list = data("required/power7-sysfs-events.txt");
    let resolver = resolver("power7", &[]);
    let on_the_pmu = |name: &&str| resolver.one(name).unwrap().counters[0].pmu == "cpu";
    assert_eq!(list.lines().filter(on_the_pmu).collect::<BTreeSet<_>>().len(), 553);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn s390_s_counter_file_gives_numbers_and_descriptions() {
    let file = data_path("required/cpum-cf-generic.ctr");
    let with = resolver("s390", &[file]);
    let without = resolver("s390", &[]);
    assert_eq!(with.catalog.events.len(), 28);
    for name in with.catalog.events.keys() {
        let event = with.one(name).unwrap();
        assert_eq!(event.counters, without.one(name).unwrap().counters, "{name}");
        assert!(!event.description.is_empty(), "{name}");
    }
    assert_eq!(
        with.one("PROBLEM_STATE_CPU_CYCLES").unwrap().description,
        "Problem-State Cycle Count"
    );
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn jaketown_s_old_file_gives_package_events_with_units_and_metrics() {
    let file = data_path("required/jaketown-uncore-interconnect.json");
    let resolver = resolver("jaketown", &[file]);
    for (name, config) in [
        ("UNC_Q_CLOCKTICKS", "0x14"),
        ("UNC_Q_RxL0P_POWER_CYCLES", "0x10"),
        ("unc_q_txl0p_power_cycles", "0xd"),
        ("UNC_Q_TxL_FLITS_G0.DATA", "0x200"),
        ("UNC_Q_TxL_FLITS_G0.NON_DATA", "0x400"),
    ] {
        check(
            &resolver,
            name,
            &[&format!("uncore_qpi_0 20 {config}"), &format!("uncore_qpi_1 21 {config}")],
        );
    }
    let data = resolver.one("UNC_Q_TxL_FLITS_G0.DATA").unwrap();
    assert_eq!((data.scope, data.scale, &*data.unit), (Scope::Package, 8.0, "Bytes"));
    assert_eq!((data.counters[0].cpus.clone(), data.on(0)), (Some(vec![0, 4]), None));

    let half_width = "UNC_Q_RxL0P_POWER_CYCLES";
    let clock = "UNC_Q_CLOCKTICKS";
    for (events, metrics) in [("", half_width), (&format!("{half_width},{clock}"), "")] {
        let selection = resolver.choose(events, metrics, &[]).unwrap();
        assert_eq!(selection.value_by_name(half_width, &[(half_width, 1), (clock, 8)]), Some(12.5));
        assert_eq!(selection.metric(half_width).scope, Scope::Package);
    }
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn the_vm_profile_s_rows_resolve_with_no_catalogue() {
    let list = data("required/vm-profile-103.csv");
    let table = data("encodings/skylakex.tsv");
    let names: Vec<_> = list.lines().skip(54).map(|row| row.split(',').nth(1).unwrap()).collect();
    assert_eq!([&Preset::VmProfile.events(), Preset::VmProfile.metrics()].concat(), names);
    for cpuid in ["GenuineIntel-6-55-4", "GenuineIntel-6-55-7", "GenuineIntel-6-5E-3"] {
        let resolver = resolver_at(&root("skylakex"), Some(cpuid), &[]).unwrap();
        let selection = resolver.choose("cycles", "", &[Preset::VmProfile]).unwrap();
        assert_eq!(selection.event_names()[..38], names[..38]);
        for event in &selection.events[..38] {
            assert!(table.contains(&format!("\n{}\t{}\n", event.name, rows(event)[0])), "{event}");
        }
        assert!(names[38..].iter().all(|name| selection.metric(name).unavailable.is_none()));
    }

    let zen = super::resolver("amdzen4", &[]).choose("", "", &[Preset::VmProfile]).unwrap();
    let lacking =
        zen.events.iter().filter(|event| event.unavailable.as_deref() == Some("this CPU lacks it"));
    assert_eq!(lacking.count(), 37);
    assert!(
        zen.metric("retiring").unavailable.is_none()
            && zen.metric("l1_bound").unavailable.is_some()
    );
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn perf_s_spellings_work() {
    let skylake = resolver("skylakex", &[]);
    for name in [
        "cpu/event=0x60,umask=8,cmask=4/",
        "cpu/config=0x4000860,period=1000/u",
        "cpu/offcore_requests_outstanding.all_data_rd,cmask=4/",
        "OFFCORE_REQUESTS_OUTSTANDING.ALL_DATA_RD/cmask=0x4/",
        "offcore_requests_outstanding.all_data_rd:cmask=0x4:k",
        "cpu/r4000860/",
        "r4000860",
    ] {
        check(&skylake, name, &["cpu 4 0x4000860"]);
    }
    check(&skylake, "cpu/event=mem-loads,ldlat=9/", &["cpu 4 0x1cd 0x9 0x0"]);
    check(&skylake, "imc/cas_count_read/", &["uncore_imc_0 20 0x304", "uncore_imc_1 21 0x304"]);
    check(&skylake, "uncore_imc_1/event=1,edge/", &["uncore_imc_1 21 0x40001"]);
    check(&skylake, "tsc", &["msr 39 0x0"]);
    assert_eq!(skylake.one("msr/tsc,name=ticks/").unwrap().name, "ticks");
    let read = skylake.one("cas_count_read").unwrap();
    assert_eq!((16384.0 * read.scale, &*read.unit), (1.0, "MiB"));
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn a_hybrid_cpu_has_a_counter_for_each_kind_of_core_that_has_the_event() {
    let hybrid = resolver("alderlake", &[]);
    check(&hybrid, "cycles", &["cpu_atom 0 0x2800000000", "cpu_core 0 0x400000000"]);
    check(&hybrid, "cpu_core/LLC-loads/", &["cpu_core 3 0x400000002"]);
    check(&hybrid, "uops_issued.any", &["cpu_atom 40 0xe", "cpu_core 4 0x1ae"]);
    let pmus = |name| {
        let event = hybrid.one(name).unwrap();
        [3, 4].map(|cpu| event.on(cpu).map_or(String::new(), |counter| counter.pmu.clone()))
    };
    assert_eq!(pmus("r1a8"), ["cpu_core", "cpu_atom"]);
    assert_eq!(pmus("slots"), ["cpu_core", ""]);
    assert_eq!(pmus("msr/tsc,cpu=cpu_atom/"), ["", "msr"]);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn a_misspelt_name_is_told_from_one_that_this_cpu_lacks() {
    let bare = resolver("icelakex", &[]);
    let full = resolver("icelakex", &[tree()]);
    assert_eq!(error(&bare, "cylces"), "unknown event `cylces`; did you mean `cycles`?");
    assert!(error(&full, "l2_rqsts.al_rfo").ends_with("did you mean `L2_RQSTS.ALL_RFO`?"));
    assert!(error(&bare, "l2_rqsts.all_rfo").ends_with("--catalog adds a vendor's"));
    assert!(error(&bare, "ipc").ends_with("it is a metric, so use -M"));
    assert_eq!(error(&bare, "uops_dispatched_port.port_0"), "this CPU lacks it");
    assert!(
        error(&full, "ls_dispatch.ld_dispatch").starts_with("this CPU lacks it, though `amdzen")
    );
    assert_eq!(error(&full, "unc_p_clockticks"), "this host has no PMU `pcu`");
    assert_eq!(error(&bare, "mrs/tsc/"), "this host has no PMU `mrs`; did you mean `msr`?");
    assert_eq!(error(&bare, "cpu/tsc/"), "only the PMU `msr` has it");
    assert!(error(&bare, "cycles:user").contains("`user` is not a modifier"));
    assert!(error(&bare, "cycles:cmask=1").ends_with("takes no terms"));
    assert!(error(&resolver("jaketown", &[]), "clockticks").starts_with("several PMUs"));
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn arm_s_tables_go_by_each_kind_of_core_and_by_a_pmu_s_identifier() {
    let tree = tree();
    let root = folder(&[
        "PMUS/little/type=8",
        "PMUS/little/cpus=0",
        "PMUS/little/format/event=config:0-15",
        "PMUS/big/type=9",
        "PMUS/big/cpus=1",
        "PMUS/big/format/event=config:0-15",
        "PMUS/arm_cmn_0/type=10",
        "PMUS/arm_cmn_0/cpumask=0",
        "PMUS/arm_cmn_0/identifier=43600",
        "PMUS/arm_cmn_0/format/type=config:0-15",
        "PMUS/arm_cmn_0/format/eventid=config:16-26",
        "devices/system/cpu/cpu0/regs/identification/midr_el1=0x00000000412fd050",
        "devices/system/cpu/cpu1/regs/identification/midr_el1=0x00000000411fd401",
        "kernel/tracing/events/sched/sched_switch/id=300",
    ]);
    let resolver = resolver_at(root.path(), None, &[tree]).unwrap();
    check(&resolver, "l1d_cache_refill", &["big 9 0x3", "little 8 0x3"]);
    check(&resolver, "sve_inst_spec", &["big 9 0x8006"]);
    check(&resolver, "hnf_cache_miss", &["arm_cmn_0 10 0x10005"]);
    check(&resolver, "sched:sched_switch", &["tracepoint 2 0x12c"]);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn a_listing_searches_descriptions_and_each_name_in_it_resolves() {
    let resolver = resolver("jaketown", &[tree()]);
    let found =
        resolver.list(&|_, description| description.contains("Mispredicted branches")).unwrap();
    assert_eq!(found[0].name, "branch-misses");
    let all = resolver.list(&|_, _| true).unwrap();
    let names: BTreeSet<_> = all.iter().map(|entry| (entry.kind, entry.name.as_str())).collect();
    assert_eq!(names.len(), all.len());
    let expected = [("event", "uncore_qpi/clockticks/"), ("metric", "cpi"), ("group", "TopdownL1")];
    assert!(expected.iter().chain(&[("preset", "vm-profile")]).all(|entry| names.contains(entry)));
    for entry in all.iter().filter(|entry| entry.kind == "event") {
        assert_eq!(resolver.one(&entry.name).unwrap().unavailable, entry.unavailable);
    }
}
