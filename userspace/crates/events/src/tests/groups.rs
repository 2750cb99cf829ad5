//! The planner, on simulated PMUs.

use std::collections::BTreeSet;

use cgmeter_abi::SLOTS;
use cgmeter_model::{EventCount, Usage};
use proptest::prelude::*;

use super::*;

fn plain(events: &str, metrics: &str) -> Result<Selection, String> {
    Resolver::default().choose(events, metrics, &[])
}

fn pack(plan: &Plan, mut fits: impl FnMut(&[usize]) -> bool) -> Vec<Vec<usize>> {
    plan.pack(0, &Vec::from_iter(0..plan.columns.len()), &mut fits)
}

fn named(plan: &Plan, groups: &[Vec<usize>]) -> Vec<String> {
    let names = |group: &Vec<usize>| {
        group.iter().map(|&column| &*plan.columns[column].name).collect::<Vec<_>>()
    };
    groups.iter().map(|group| names(group).join(" ")).collect()
}

/// Whether the metric has a value when only `group` has had a turn.
fn is_within(metric: &Metric, plan: &Plan, group: &[usize]) -> bool {
    let totals = |column| EventCount::new(1, group.contains(&column).into());
    metric.of(&one_busy_second((0..plan.columns.len()).map(totals)), SECOND).is_some()
}

#[test]
fn the_defaults_are_one_group_with_nothing_twice() {
    let Selection { plan, .. } = plain("", "").unwrap();
    assert_eq!(named(&plan, &plan.guess(0)), ["cycles instructions cache-misses"]);
}

#[test]
fn a_bundle_that_is_split_is_known() {
    let Selection { plan, .. } = plain("r1,r2,r3", "a=r2/r3").unwrap();
    let split = |room| plan.split_bundles(&pack(&plan, |group| group.len() <= room));
    assert_eq!([split(2), split(1)], [vec![], vec![vec![1, 2]]]);
}

#[test]
fn a_trial_finds_events_that_need_the_same_counter() {
    let Selection { plan, .. } = plain("cs,r1,r2,r3,r4,r5", "").unwrap();
    let fits = |group: &[usize]| {
        group.iter().filter(|&&column| column != 0).count() <= 3
            && !(group.contains(&1) && group.contains(&2))
    };
    assert_eq!(named(&plan, &pack(&plan, fits)), ["r1 r3 r4 cs", "r2 r5"]);
}

#[test]
fn a_ratio_reads_a_shared_event_from_its_own_group() {
    let Selection { plan, metrics, .. } = plain("r1", "a=(r2+r3+r4)/r1,b=(r5+r6)/r1").unwrap();
    let groups = pack(&plan, |group| group.len() <= 4);
    assert_eq!(named(&plan, &groups), ["r1 r2 r3 r4", "r1 r5 r6"]);
    let within = |metric| [0, 1].map(|group| is_within(metric, &plan, &groups[group]));
    assert_eq!([&metrics[0], &metrics[1]].map(within), [[true, false], [false, true]]);
}

#[test]
fn a_group_that_no_switch_could_read_is_refused_unless_it_is_weak() {
    let nine = "{r1,r2,r3,r4,r5,r6,r7,r8,r9}";
    assert!(plain(nine, "").err().unwrap().contains("only 8 events of the group with `r1`"));
    assert_eq!(plain(&format!("{nine}:W"), "").unwrap().plan.guess(0).len(), 3);
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn slots_leads_every_group_that_has_a_share_of_it() {
    let resolver = resolver("sapphirerapids", &[]);
    let Selection { plan, .. } =
        resolver.choose("{cycles,topdown-retiring},topdown-be-bound:u", "", &[]).unwrap();
    assert_eq!(
        named(&plan, &plan.guess(0)),
        ["slots cycles topdown-retiring", "slots:u topdown-be-bound:u"]
    );

    for model in ["icelakex", "sapphirerapids", "alderlake"] {
        let selection = super::resolver(model, &[]).choose("", "", &[Preset::Topdown]).unwrap();
        let plan = &selection.plan;
        let groups = plan.guess(0);
        for group in &groups {
            let mut leaders =
                group.iter().filter_map(|&column| plan.counter(column, 0).unwrap().leader());
            assert!(leaders.all(|leader| leader == plan.counter(group[0], 0).unwrap().encoding));
        }
        let level_1 = Preset::Topdown.metrics()[..4].iter().map(|name| selection.metric(name));
        let has_all = |group: &Vec<_>| level_1.clone().all(|metric| is_within(metric, plan, group));
        assert!(groups.iter().any(has_all), "{model}: {:#?}", named(plan, &groups));
    }
}

#[test]
#[ignore = "needs the outside test data in CGMETER_TEST_DATA"]
fn a_hybrid_cpu_has_clocks_only_if_an_event_is_on_one_kind_of_core() {
    let resolver = resolver("alderlake", &[]);
    assert_eq!(resolver.choose("", "", &[]).unwrap().plan.columns.len(), 4);
    let Selection { plan, .. } = resolver.choose("cpu_core/cycles/", "", &[]).unwrap();
    assert_eq!(
        [0, 4].map(|cpu| named(&plan, &plan.guess(cpu))),
        [["cpu_core/cycles/ dummy"], ["dummy"]]
    );
    assert_eq!(
        plan.confinement(|column| if plan.counter(column, 0).is_some() { 1 } else { 3 }),
        [(0, 0.25)]
    );
    let counted =
        |column| EventCount::new(800, if plan.counter(column, 0).is_some() { 1 } else { 3 });
    let mut usage = Usage::default();
    usage.events = (0..plan.columns.len()).map(counted).collect();
    plan.limit_to_own_cores(&mut usage);
    assert_eq!(usage.events[0].count, 200);
}

proptest! {
    #![proptest_config(cgmeter_testing::seeded())]

    #[test]
    fn seventy_events_take_turns_in_groups_that_fit_and_keep_their_ratios(
        ratios in prop::collection::vec(prop::collection::btree_set(0..70_u8, 2..=4), 0..12),
        counters in 1..12_usize,
    ) {
        let events = Vec::from_iter((0..70).map(|code| format!("r{code}"))).join(",");
        let product = |codes: &BTreeSet<u8>| Vec::from_iter(codes.iter().map(|c| format!("r{c}"))).join("*");
        let metrics = ratios.iter().enumerate().map(|(n, codes)| format!("m{n}={}", product(codes)));
        let Selection { plan, metrics, .. } = plain(&events, &Vec::from_iter(metrics).join(",")).unwrap();
        let groups = pack(&plan, |group| group.len() <= counters);

        let room = counters.min(SLOTS);
        let mut placed = groups.concat();
        placed.sort();
        prop_assert_eq!(placed, Vec::from_iter(0..plan.columns.len()));
        prop_assert!(groups.iter().all(|group| group.len() <= room));
        prop_assert!(groups.len() <= plan.columns.len().div_ceil(room) + 1);
        // Each ratio has up to four events.
        if counters >= 4 {
            for metric in &metrics {
                prop_assert!(groups.iter().any(|group| is_within(metric, &plan, group)));
            }
        }
    }
}
