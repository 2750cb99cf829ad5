//! Our own tables and formulas, against worked examples and against perf's.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::*;

/// A sysfs root that suits each model well enough, and the model's id.
const MODELS: [(&str, &str); 25] = [
    ("skylakex", "GenuineIntel-6-5E-3"),
    ("skylakex", "GenuineIntel-6-55-4"),
    ("skylakex", "GenuineIntel-6-55-7"),
    ("icelakex", "GenuineIntel-6-7E-5"),
    ("icelakex", "GenuineIntel-6-6A-6"),
    ("icelakex", "GenuineIntel-6-8C-1"),
    ("icelakex", "GenuineIntel-6-A7-1"),
    ("sapphirerapids", "GenuineIntel-6-8F-8"),
    ("sapphirerapids", "GenuineIntel-6-CF-2"),
    ("sapphirerapids", "GenuineIntel-6-AD-1"),
    ("alderlake", "GenuineIntel-6-97-2"),
    ("alderlake", "GenuineIntel-6-AA-4"),
    ("alderlake", "GenuineIntel-6-BD-1"),
    ("alderlake", "GenuineIntel-6-C6-2"),
    ("jaketown", "GenuineIntel-6-BE-0"),
    ("jaketown", "GenuineIntel-6-AF-3"),
    ("jaketown", "GenuineIntel-6-B6-4"),
    ("amdzen4", "AuthenticAMD-25-11-1"),
    ("amdzen4", "AuthenticAMD-26-2-1"),
    ("qemu-neoverse-n1", "0x00000000411fd401"),
    ("qemu-neoverse-n1", "0x00000000410fd490"),
    ("qemu-neoverse-n1", "0x00000000410fd493"),
    ("qemu-neoverse-n1", "0x00000000410fd4f1"),
    ("qemu-neoverse-n1", "0x00000000410fd8e0"),
    ("qemu-neoverse-n1", "0x00000000410fd830"),
];

/// perf has events for these, and no top-down formulas yet.
const NEWEST: [(&str, &str); 2] =
    [("alderlake", "GenuineIntel-6-CC-2"), ("jaketown", "GenuineIntel-6-DD-0")];

/// A model's resolver with no catalogue, and its resolver with perf's.
fn pair((model, cpuid): (&str, &str)) -> (Resolver, Resolver) {
    let resolver = |catalogs: &[_]| resolver_at(&root(model), Some(cpuid), catalogs).unwrap();
    (resolver(&[]), resolver(&[tree()]))
}

fn check(resolver: &Resolver, counts: &[(&str, u64)], expected: &[(&str, f64)]) {
    let selection = resolver.choose("cs", "", &[Preset::Topdown]).unwrap();
    for &(name, share) in expected {
        assert_close(selection.value_by_name(name, counts), share, name);
    }
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn skylake_with_a_sibling_that_runs_half_of_the_time() {
    let resolver = resolver("skylakex", &[]);
    // 1,000 cycles, half with four slots and half with two, are 3,000 slots.
    let counts = [
        ("cpu_clk_unhalted.thread", 1000),
        ("cpu_clk_unhalted.one_thread_active", 5),
        ("cpu_clk_unhalted.ref_xclk", 10),
        ("idq_uops_not_delivered.core", 300),
        ("uops_issued.any", 1400),
        ("uops_retired.retire_slots", 1200),
        ("int_misc.recovery_cycles_any", 50),
        ("cycle_activity.stalls_total", 480),
        ("cycle_activity.stalls_mem_any", 460),
        ("cycle_activity.stalls_l1d_miss", 400),
        ("cycle_activity.stalls_l2_miss", 300),
        ("cycle_activity.stalls_l3_miss", 180),
        ("exe_activity.bound_on_stores", 20),
        ("exe_activity.1_ports_util", 100),
        ("exe_activity.2_ports_util", 100),
        ("mem_load_retired.l2_hit", 60),
        ("mem_load_retired.fb_hit", 40),
        ("mem_load_retired.l1_miss", 80),
        ("l1d_pend_miss.fb_full:cmask=1", 10),
        ("offcore_requests_outstanding.all_data_rd:cmask=0x4", 150),
        ("offcore_requests_outstanding.cycles_with_data_rd", 400),
    ];
    let expected = [0.1, 0.1, 0.4, 0.4, 0.3, 0.1, 0.06, 0.09, 0.12, 0.19, 0.15, 0.25];
    let names = Preset::VmProfile.metrics().iter().copied();
    check(&resolver, &counts, &names.zip(expected).collect::<Vec<_>>());
}

#[test]
fn a_vm_without_the_slots_counter_uses_general_ones() {
    let root = folder(&["PMUS/cpu/type=4", "PMUS/cpu/format/cmask=config:24-31"]);
    let resolver = resolver_at(root.path(), Some("GenuineIntel-6-8F-8"), &[]).unwrap();
    let counts = [
        ("topdown.slots_p", 1000),
        ("r19c", 210),
        ("int_misc.uop_dropping", 10),
        ("topdown.backend_bound_slots", 450),
        ("topdown.memory_bound_slots", 300),
        ("uops_retired.slots", 300),
    ];
    let expected = [0.2, 0.05, 0.3, 0.45, 0.3, 0.15];
    let names = Preset::Topdown.metrics().iter().copied();
    check(&resolver, &counts, &names.zip(expected).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn a_hybrid_cpu_s_shares_are_weighted_by_the_time_on_each_kind_of_core() {
    let resolver = resolver("alderlake", &[]);
    let selection = resolver.choose("cs", "retiring", &[]).unwrap();
    // Of all slots, 1/4 retire on the big cores and 1/5 on the small ones.
    let retiring = |big_ns, small_ns| {
        let totals = |event: &Event| {
            let counted_ns = if event.on(0).is_some() { big_ns } else { small_ns };
            EventCount::new(100, counted_ns)
        };
        let usage = one_busy_second(selection.plan.columns.iter().map(totals));
        selection.metric("retiring").of(&usage, SECOND)
    };
    assert_close(retiring(3, 1), 0.2375, "on both");
    assert_close(retiring(0, 1), 0.2, "on small cores");
    assert_eq!(retiring(0, 0), None);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn a_cpu_with_no_level_1_says_so() {
    let root = root("qemu-neoverse-n1");
    let resolver = resolver_at(&root, Some("0x00000000414fd0c1"), &[]).unwrap();
    let selection = resolver.choose("cs", "", &[Preset::Topdown]).unwrap();
    let names = "`frontend_bound`, `bad_speculation`, `retiring`, `backend_bound`".to_owned();
    assert_eq!(
        selection.unavailable_metrics(),
        [(names, "cgmeter has no formula for it on this CPU")]
    );
    assert_eq!(selection.event_names(), ["cs"]);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn our_encodings_are_perf_s() {
    let mut unconfirmed: Vec<_> = builtin::events().map(|(name, _)| name).collect();
    for model in MODELS.into_iter().chain(NEWEST) {
        let (ours, perfs) = pair(model);
        for (name, _) in
            builtin::events().filter(|(name, _)| perfs.catalog.events.contains_key(*name))
        {
            let theirs = perfs.one(name).unwrap().counters;
            for counter in ours.one(name).unwrap().counters {
                assert!(theirs.contains(&counter), "{model:?} {name}: {counter:?}");
                unconfirmed.retain(|other| *other != name);
            }
        }
    }
    assert_eq!(unconfirmed, [""; 0]);
}

/// Counts that depend only on the encoding, in proportions that keep most shares above 0.
fn made_up(event: &Event, seed: u64) -> u64 {
    let config = match event.counters[0].encoding.config[0] {
        // Skymont's fixed counters, and the general events that count the same.
        0x600 => 0x19c,
        0x700 => 0x2c2,
        config => config,
    };
    let mut hasher = DefaultHasher::new();
    (config, seed).hash(&mut hasher);
    let typical = match config {
        0x400 => 60_000,
        0x3c | 0x76 | 0x11 => 3000,
        0x3e | 0x3f => 5000,
        0x10 | 0x8162 => 50,
        _ => 1000,
    };
    typical + hasher.finish() % typical
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn our_formulas_agree_with_perf_s_on_every_model() {
    let mut compared = 0;
    for model in MODELS {
        let (ours, perfs) = pair(model);
        let ours = ours.choose("cs", "", &[Preset::Topdown]).unwrap();
        assert_eq!(ours.unavailable_metrics(), [], "{model:?}");
        for (metric, (pmu, cpu)) in ours.metrics.iter().flat_map(|metric| {
            perfs.machine.kinds_of_core().into_iter().map(move |kind| (metric, kind))
        }) {
            let name = metric.name.as_str();
            let Some(theirs) = perf_s_version(&perfs, name, pmu) else { continue };
            let mut inside = 0;
            for seed in 0..40 {
                let count = |event: &Event| event.on(cpu).map(|_| made_up(event, seed));
                // Small cores have level 1 only.
                let Some(value) = ours.value(name, count) else { continue };
                let expected = theirs.value(&theirs.metrics[0].name, count).unwrap() / 100.0;
                assert_close(
                    Some(value),
                    expected.clamp(0.0, 1.0),
                    &format!("{model:?} {pmu} {name}"),
                );
                inside += usize::from(value > 0.0 && value < 1.0);
            }
            compared += usize::from(inside != 0);
        }
    }
    assert_eq!(compared, 234);
}

/// A selection of just the metric of perf's that means the same as ours, as a percentage.
fn perf_s_version(perfs: &Resolver, name: &str, pmu: &str) -> Option<Selection> {
    let synonyms = match name {
        "ext_memory_bound" => vec!["tma_dram_bound"],
        "ext_memory_bandwidth" => vec!["tma_mem_bandwidth"],
        "ext_memory_latency" => vec!["tma_mem_latency"],
        "memory_bound" => vec!["backend_bound_memory", "backend_bound_by_memory"],
        "core_bound" => vec!["backend_bound_cpu", "backend_bound_by_cpu"],
        _ => vec![],
    };
    let tma = format!("tma_{name}");
    let metric_sources =
        [&tma, name].into_iter().chain(synonyms).filter_map(|name| perfs.catalog.metrics.get(name));
    let core = perfs.machine.cores().find(|core| core.name == pmu)?;
    let metric_source =
        metric_sources.flatten().find(|metric_source| metric_source.pmus.matches(core))?;
    let compile::Compiled { metric, events } = perfs.catalog_metric(metric_source).unwrap();
    let mut metrics = vec![metric];
    assert_eq!(metrics[0].unavailable, None, "{}", metric_source.name);
    let plan = Plan::new(&perfs.machine, &events, Vec::new(), &mut metrics).unwrap();
    Some(Selection { progress: None, events, metrics, plan })
}
