//! `llc-misses` and the level of `cache-misses`, against perf's tables.

use super::*;

fn config(resolver: &Resolver, name: &str) -> Option<u64> {
    Some(resolver.one(name).ok()?.counters.first()?.encoding.config[0])
}

/// Checks that our `llc-misses` is the union of perf's events `theirs`, and the level of
/// `cache-misses`.
fn check(model: &str, cpuid: &str, level: CacheLevel, theirs: &[&str]) {
    let ours = resolver_at(&root(model), Some(cpuid), &[]).unwrap();
    let perfs = resolver_at(&root(model), Some(cpuid), &[tree()]).unwrap();
    let union = theirs.iter().map(|name| config(&perfs, name).expect(name)).reduce(|a, b| a | b);
    assert_eq!(config(&ours, "llc-misses"), union, "{cpuid}");
    assert_eq!(ours.one("cache-misses").unwrap().cache_level, Some(level), "{cpuid}");
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn on_intel_it_is_the_architectural_event() {
    for model in ["2D-7", "3F-2", "55-4", "6A-6", "8F-8", "AD-1", "AF-3", "BE-0", "DD-0"] {
        let cpuid = format!("GenuineIntel-6-{model}");
        check("skylakex", &cpuid, CacheLevel::Llc, &["longest_lat_cache.miss"]);
    }
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn on_amd_it_is_every_fill_from_beyond_the_core_complex() {
    let check = |model: &str, event: &str, sources: &str| {
        let names = sources.split_whitespace().map(|source| format!("{event}.{source}"));
        let names = Vec::from_iter(names);
        let names = Vec::from_iter(names.iter().map(String::as_str));
        check("amdzen4", &format!("AuthenticAMD-{model}-0"), CacheLevel::L2, &names);
    };
    check("23-1", "", "");
    let zen2 = "ls_mabresp_lcl_dram ls_mabresp_rmt_cache ls_mabresp_rmt_dram";
    check("23-31", "ls_refills_from_sys", zen2);
    for zen3 in ["25-1", "25-21", "25-50"] {
        let sources = "ext_cache_local ext_cache_remote mem_io_local mem_io_remote";
        check(zen3, "ls_any_fills_from_sys", sources);
    }
    for zen4_or_5 in ["25-11", "25-61", "25-A0", "26-2", "26-44"] {
        check(zen4_or_5, "ls_any_fills_from_sys", "remote_cache dram_io_all alternate_memories");
    }
    check("26-50", "ls_any_fills_from_sys", "remote_cache dram_io_all alt_mem");
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn on_neoverse_it_is_the_last_level_s_read_misses() {
    for part in ["d0c", "d40", "d49", "d4f", "d83", "d8e"] {
        let cpuid = format!("0x00000000410f{part}0");
        check("qemu-neoverse-n1", &cpuid, CacheLevel::L1d, &["ll_cache_miss_rd"]);
    }
    check("qemu-neoverse-n1", "0x00000000410fd080", CacheLevel::L1d, &[]);
    check("qemu-power9", "0x004e1202", CacheLevel::L1d, &[]);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn it_joins_the_defaults_where_it_exists_and_is_not_read_twice() {
    // Whether it is among the events, and how many counters a switch reads.
    let defaults = |resolver: Resolver| {
        let selection = resolver.choose("", "", &[]).unwrap();
        (selection.event_names().contains(&"llc-misses"), selection.plan.guess(0).concat().len())
    };
    for (model, expected) in [
        ("icelakex", (true, 3)),
        ("alderlake", (true, 3)),
        ("amdzen4", (true, 4)),
        ("qemu-neoverse-n1", (false, 3)),
        ("qemu-power9", (false, 3)),
    ] {
        let resolver = resolver(model, &[]);
        assert_eq!(defaults(resolver), expected, "{model}");
    }
    let real_n1 = folder(&[
        "CPUID=0x00000000413fd0c1",
        "PMUS/armv8_pmuv3_0/type=8",
        "PMUS/armv8_pmuv3_0/cpus=0-1",
        "PMUS/armv8_pmuv3_0/events/cpu_cycles=event=0x0011",
        "PMUS/armv8_pmuv3_0/events/ll_cache_miss_rd=event=0x0037",
    ]);
    assert_eq!(defaults(resolver_at(real_n1.path(), None, &[]).unwrap()), (true, 4));
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn perf_s_own_spelling_keeps_perf_s_meaning() {
    let resolver = resolver("amdzen4", &[]);
    let configs =
        ["LLC-misses", "LLC-load-misses", "llc-misses"].map(|name| config(&resolver, name));
    assert_eq!(configs, [0x10002, 0x10002, 0xdc44].map(Some));
}
