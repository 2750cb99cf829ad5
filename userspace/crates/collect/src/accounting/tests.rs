//! Drives the accounts as the collector does, with made-up cgroups and charges.

mod places;

use cgmeter_abi::{CgroupId, OngoingWait};
use cgmeter_model::{Field, Key, Row, Span, Usage};
use proptest::prelude::*;

use super::*;
use crate::workload::{Filter, ListedCgroup, Tree};

struct FakeHost {
    tree: Tree,
    accounts: Accounts,
    now_ns: u64,
    closed_ns: u64,
}

impl FakeHost {
    fn new(max_workloads: usize, min_lifetime_ns: u64) -> Self {
        let filter = Filter::new(&[], &[Filter::parse_glob("*hidden").unwrap()]).unwrap();
        let accounts = Accounts::new(Policy { max_workloads, min_lifetime_ns });
        Self { tree: Tree::new(filter), accounts, now_ns: 0, closed_ns: 0 }
    }

    fn make(&mut self, id: u64, parent: u64, name: &str) {
        let entry = ListedCgroup { id: CgroupId(id), parent: CgroupId(parent), name: name.into() };
        assert!(self.tree.add(&entry, Some(self.now_ns)));
    }

    fn charge(&mut self, id: u64, cpu_ns: u64, wait_ns: u64) {
        let usage = Usage::of(cpu_ns, wait_ns);
        self.accounts.charge(&self.tree, CgroupId(id), usage, self.now_ns);
    }

    fn remove(&mut self, id: u64) {
        self.tree.mark_removed(CgroupId(id), self.now_ns);
        while let Some(id) = self.tree.pop_removed(self.now_ns) {
            self.accounts.retire(&self.tree, id, self.now_ns);
            self.tree.forget(id);
        }
    }

    /// The late rows, and then the others.
    fn close(&mut self) -> Vec<Row> {
        let span = Span { start_mono_ns: self.closed_ns, end_mono_ns: self.now_ns };
        self.closed_ns = self.now_ns;
        let [rows, late_rows] = self.accounts.close(&self.tree, &[], span, self.now_ns);
        [late_rows, rows].concat()
    }

    /// Each row as `name cpu_ns`, marked if it is the workload's last.
    fn check(&mut self, expected: &[&str]) {
        let describe = |Row { workload, usage, ended, .. }| {
            format!("{} {}{}", workload.name, usage.cpu_ns(), if ended { " ended" } else { "" })
        };
        assert_eq!(self.close().into_iter().map(describe).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_path_made_again_within_an_interval_is_one_row() {
    let mut host = FakeHost::new(10, 0);
    host.make(2, 1, "web");
    host.charge(2, 5, 0);
    host.remove(2);
    host.make(3, 1, "web");
    host.charge(3, 7, 0);
    host.check(&["web 12"]);
    host.remove(3);
    host.check(&["web 0 ended"]);
    host.check(&[]);
}

#[test]
fn excluded_unknown_and_surplus_cgroups_leak_into_no_workload() {
    let mut host = FakeHost::new(1, 0);
    for (id, name) in [(2, "first"), (3, "second"), (4, "hidden")] {
        host.make(id, 1, name);
        host.charge(id, id, 0);
    }
    host.charge(99, 99, 0);
    host.check(&["second 3", "overflow 2", "unattributed 99"]);
    assert_eq!(host.accounts.overflow_charges(), 1);
}

#[test]
fn short_lives_fold_into_the_nearest_ancestor_that_lasts() {
    let mut host = FakeHost::new(10, 100);
    host.make(2, 1, "lasting");
    host.make(3, 2, "brief");
    host.make(4, 3, "briefer");
    host.make(5, 3, "hidden");
    (2..=5).for_each(|id| host.charge(id, id, 0));
    host.check(&[]);
    host.now_ns = 99;
    [5, 4, 3].into_iter().for_each(|id| host.remove(id));
    host.check(&[]);
    host.now_ns = 100;
    host.check(&["lasting 9"]);
}

#[test]
fn a_roll_up_keeps_what_a_child_used_and_never_waits_for_its_age() {
    let mut host = FakeHost::new(10, 100);
    host.make(2, 1, "web.service");
    host.now_ns = 100;
    host.make(3, 2, "worker");
    host.make(4, 3, "thread");
    (2..=4).for_each(|id| host.charge(id, id, 0));
    host.remove(4);
    host.check(&["web 9"]);
    host.remove(3);
    host.check(&[]);
}

/// Each row's name, CPU time and span.
fn spans(rows: &[Row]) -> Vec<(&str, u64, [u64; 2])> {
    let span = |row: &Row| [row.span.start_mono_ns, row.span.end_mono_ns];
    rows.iter().map(|row| (&*row.workload.name, row.usage.cpu_ns(), span(row))).collect()
}

#[test]
fn usage_that_was_held_back_keeps_the_span_in_which_it_happened() {
    let mut host = FakeHost::new(10, 35);
    host.make(2, 1, "young");
    host.make(3, 1, "brief");
    for now_ns in [10, 20, 30] {
        host.now_ns = now_ns;
        host.charge(2, 10, 0);
        host.charge(3, if now_ns == 20 { 4 } else { 0 }, 0);
        host.check(&[]);
    }
    host.remove(3);
    host.now_ns = 40;
    (1..=2).for_each(|id| host.charge(id, 10, 0));
    let late = [("root", 4, [10, 20]), ("young", 30, [0, 30])];
    let current = [("root", 10, [30, 40]), ("young", 10, [30, 40])];
    assert_eq!(spans(&host.close()), [late, current].concat());
}

#[test]
fn usage_that_waits_for_a_name_does_too() {
    let mut host = FakeHost::new(10, 0);
    host.make(2, 1, "web");
    host.tree.get(CgroupId(2)).unwrap().pending.expect(1, 25);
    let mut rows = Vec::new();
    for now_ns in [10, 20, 30] {
        host.now_ns = now_ns;
        host.charge(2, 10, 0);
        rows.extend(host.close());
    }
    assert_eq!(spans(&rows), [("web", 20, [0, 20]), ("web", 10, [20, 30])]);
}

#[test]
fn a_wait_is_blamed_on_its_own_workload_a_neighbour_or_nobody() {
    let mut host = FakeHost::new(10, 100);
    for (id, parent, name) in [(2, 1, "web.service"), (3, 2, "worker"), (4, 1, "batch")] {
        host.make(id, parent, name);
    }
    host.make(5, 1, "hidden");
    host.now_ns = 100;
    host.make(6, 4, "young");
    host.charge(4, 1, 0);
    host.charge(2, 0, 63);
    let holders =
        [CgroupId(3), CgroupId(4), CgroupId(6), CgroupId(5), CgroupId(99), CgroupId::IDLE];
    let weighted = Vec::from_iter(holders.into_iter().zip([1, 2, 4, 8, 16, 32]));
    host.accounts.sample(&host.tree, CgroupId(2), &weighted, 100);
    let rows = host.close();
    assert_eq!(Field::BLAME.map(|cause| rows[1].usage.get(cause)), [1, 0, 24, 32].map(Some));
    let culprits = rows[1].culprits.iter().map(|culprit| (&culprit.workload.key, culprit.wait_ns));
    assert_eq!(Vec::from_iter(culprits), [(&Key::Cgroup("/batch".into()), 6)]);
    assert_eq!(rows[0].usage.get(Field::CausedNs), Some(6));
}

#[test]
fn a_wait_in_progress_has_its_causes_and_only_its_new_part_goes_to_a_new_cgroup() {
    let mut host = FakeHost::new(10, 0);
    for (id, name) in [(2, "batch"), (3, "first"), (4, "second")] {
        host.make(id, 1, name);
    }
    let mut wait_in = |id, wait_ns, new_ns| {
        let task = OngoingWait {
            cgroup: CgroupId(id),
            wait_ns,
            new_ns,
            throttled_ns: wait_ns / 4,
            holders: [CgroupId(2); cgmeter_abi::WAIT_SAMPLES],
        };
        host.charge(2, 1, 0);
        host.accounts.charge_waiting(&host.tree, task.cgroup, &[task], 0);
        let row = &host.close()[1];
        let named_ns = row.culprits.iter().map(|culprit| culprit.wait_ns).sum();
        [row.usage.wait_ns(), row.usage.or_zero(Field::BlameThrottledNs), named_ns]
    };
    assert_eq!(wait_in(3, 4000, 3000), [3000, 750, 2250]);
    assert_eq!(wait_in(4, 5000, 1000), [1000, 250, 750]);
    // Another task's wait in the first cgroup owes nothing to the one that has left.
    assert_eq!(wait_in(3, 2000, 2000), [2000, 500, 1500]);
}

#[test]
fn each_task_in_a_wait_counts_by_its_time_that_was_not_throttled() {
    let mut host = FakeHost::new(10, 0);
    for (id, name) in [(2, "a"), (3, "b"), (4, "c")] {
        host.make(id, 1, name);
        host.charge(id, 1, 0);
    }
    let waiting = |holder, wait_ns, throttled_ns| OngoingWait {
        wait_ns,
        new_ns: wait_ns,
        throttled_ns,
        holders: [CgroupId(holder); cgmeter_abi::WAIT_SAMPLES],
        ..bytemuck::Zeroable::zeroed()
    };
    // A sample of a finished wait is weighted on the same scale.
    host.charge(1, 0, 128);
    host.accounts.sample(&host.tree, CgroupId(1), &[(CgroupId(4), 128)], 0);
    let tasks = [waiting(2, 1024, 768), waiting(3, 512, 0)];
    host.accounts.charge_waiting(&host.tree, CgroupId(1), &tasks, 0);
    let rows = host.close();
    let culprits =
        rows[0].culprits.iter().map(|culprit| (&*culprit.workload.name, culprit.wait_ns));
    assert_eq!(Vec::from_iter(culprits), [("b", 512), ("a", 256), ("c", 128)]);
}

#[test]
fn samples_that_come_before_any_usage_are_kept_and_an_empty_charge_is_no_workload() {
    let mut host = FakeHost::new(10, 0);
    [(2, "web"), (3, "slice")].into_iter().for_each(|(id, name)| host.make(id, 1, name));
    host.charge(3, 0, 0);
    host.accounts.sample(&host.tree, CgroupId(2), &[(CgroupId(2), 5)], 0);
    host.charge(2, 0, 7);
    assert_eq!(host.close()[0].usage.get(Field::BlameSelfNs), Some(7));
    assert_eq!((host.accounts.workloads(), host.accounts.overflow_charges()), (1, 0));
}

#[test]
fn late_usage_is_marked_as_folded_only_for_a_workload_that_has_had_a_row() {
    for has_run in [false, true] {
        let mut host = FakeHost::new(10, 100);
        host.make(2, 1, "brief");
        host.charge(2, 4, 0);
        host.charge(1, has_run.into(), 0);
        host.now_ns = 10;
        host.close();
        host.remove(2);
        assert_eq!(host.close()[0].folded, has_run);
    }
}

#[test]
fn what_is_busy_takes_in_excluded_cgroups_and_leaves_out_idle() {
    let mut host = FakeHost::new(10, 0);
    host.make(2, 1, "hidden");
    [(1, 1), (2, 2), (CgroupId::IDLE.0, 4)].into_iter().for_each(|(id, ns)| host.charge(id, ns, 0));
    assert_eq!([(); 2].map(|()| host.accounts.take_busy().cpu_ns()), [3, 0]);
    host.check(&["root 1", "idle 4"]);
}

proptest! {
    #![proptest_config(cgmeter_testing::seeded())]

    #[test]
    fn totals_are_conserved_under_any_churn(
        lives in prop::collection::vec((1..1_000_u64, 0..20_u64, 0..4_u8, any::<bool>()), 1..100),
        max_workloads in 1..5_usize,
    ) {
        let mut host = FakeHost::new(max_workloads, 10);
        let sum = |rows: Vec<Row>| rows.iter().map(|row| row.usage.cpu_ns()).sum::<u64>();
        let mut reported_ns = 0;
        for (id, &(cpu_ns, lifetime_ns, name, closes)) in (2..).zip(&lives) {
            host.make(id, 1, &name.to_string());
            host.charge(id, cpu_ns, 0);
            reported_ns += if closes { sum(host.close()) } else { 0 };
            host.now_ns += lifetime_ns;
            host.remove(id);
        }
        reported_ns += sum(host.close());
        prop_assert_eq!(reported_ns, lives.iter().map(|(cpu_ns, ..)| cpu_ns).sum::<u64>());
        prop_assert!(host.accounts.workloads() <= 1, "only the root can remain");
    }
}
