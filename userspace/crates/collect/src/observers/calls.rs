//! Remembers which workloads call which, and says so in the rows where it matters. Wakeups go both
//! ways between a client and its server, so they alone cannot tell the two apart.

use std::sync::Arc;

use cgmeter_abi::files::OpenEnd;
use cgmeter_model::{Field, Key, Relation, RelationKind, Row, Workload};
use foldhash::{HashMap, HashSet};

use super::workload_of;
use crate::accounting::connections::Servers;
use crate::workload::Tree;

/// How long a pair is remembered. A pass finds a brief connection only now and then.
const REMEMBERED_NS: u64 = 300_000_000_000;

/// About 4 MiB of them.
const MOST_PAIRS: usize = 32_768;

/// The most calls that a row names.
const MOST_CALLS: usize = 16;

/// A call is named if the caller waited behind its server for one part in this many of the time.
const LEAST_WAIT_PART: u64 = 200;

#[derive(Default)]
pub struct Calls {
    /// When each caller and server were last found connected.
    seen_mono_ns: HashMap<(Key, Key), u64>,
    /// When each workload was last found with a TCP connection that it had accepted.
    accepted_mono_ns: HashMap<Key, u64>,
    /// Whether the last pass found more pairs than there is room for.
    pub is_full: bool,
}

impl Calls {
    /// Takes in the ends that a pass has found.
    pub fn observe(&mut self, tree: &Tree, ends: &[OpenEnd], servers: &Servers<'_>, now_ns: u64) {
        let mut cgroups = HashSet::default();
        for end in ends {
            cgroups.extend(servers.of(end).iter().map(|server| (end.cgroup, server.cgroup)));
        }
        let accepted = ends.iter().filter(|end| end.kind == OpenEnd::TCP_ACCEPTED);
        for cgroup in HashSet::from_iter(accepted.map(|end| end.cgroup)) {
            self.accepted_mono_ns.extend(workload_of(tree, cgroup).map(|key| (key, now_ns)));
        }
        self.is_full = false;
        for (caller, server) in cgroups {
            let pair = workload_of(tree, caller).zip(workload_of(tree, server));
            let Some(pair) = pair.filter(|(caller, server)| caller != server) else { continue };
            if self.seen_mono_ns.len() < MOST_PAIRS || self.seen_mono_ns.contains_key(&pair) {
                self.seen_mono_ns.insert(pair, now_ns);
            } else {
                self.is_full = true;
            }
        }
    }

    /// Names in each row those that it calls, among those that it waited for. A row that waited, or made
    /// others wait, also says whether it has callers.
    pub fn add_to_rows(&mut self, rows: &mut [Row], now_ns: u64) {
        self.seen_mono_ns.retain(|_, seen_ns| now_ns - *seen_ns < REMEMBERED_NS);
        self.accepted_mono_ns.retain(|_, seen_ns| now_ns - *seen_ns < REMEMBERED_NS);
        for row in rows {
            let contended_ns = row.usage.lost_ns().max(row.usage.or_zero(Field::CausedNs));
            if contended_ns >= row.span.ns() / LEAST_WAIT_PART
                && self.accepted_mono_ns.contains_key(&row.workload.key)
            {
                row.details.tasks_mut().has_callers = true;
            }
            let is_called = |other: &&Arc<Workload>| {
                self.seen_mono_ns.contains_key(&(row.workload.key.clone(), other.key.clone()))
            };
            let called =
                Vec::from_iter(waited_for(row).filter(is_called).take(MOST_CALLS).cloned());
            for workload in called {
                row.details.relate(Relation {
                    kind: RelationKind::Call,
                    workload,
                    ns: 0,
                    count: 0,
                });
            }
        }
    }
}

/// The workloads that ended a row's sleeps, and then those behind which it waited for a CPU.
fn waited_for(row: &Row) -> impl Iterator<Item = &Arc<Workload>> {
    let wakers = row.details.related(RelationKind::Wakeup).map(|wakeups| &wakeups.workload);
    let least_ns = row.span.ns() / LEAST_WAIT_PART;
    let culprits = row.culprits.iter().filter(move |culprit| culprit.wait_ns >= least_ns);
    wakers.chain(culprits.map(|culprit| &culprit.workload))
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use cgmeter_abi::CgroupId;
    use cgmeter_testing::incidents::{behind, related, row};

    use super::*;
    use crate::sources::fake_tree;

    /// `/web` was found to call `/db` at time zero. Checks whether `row` has a call at `now_ns`.
    fn check(row: Row, now_ns: u64, has_call: bool) {
        let ends = [(3, OpenEnd::PIPE_WRITER), (2, OpenEnd::PIPE_READER)]
            .map(|(id, kind)| OpenEnd { cgroup: CgroupId(id), kind, ..OpenEnd::zeroed() });
        let tree = fake_tree(&["/db", "/web"], None);
        let mut calls = Calls::default();
        calls.observe(&tree, &ends, &Servers::among(&ends), 0);
        calls.observe(&tree, &[], &Servers::default(), 1);
        let mut rows = [row];
        calls.add_to_rows(&mut rows, now_ns);
        assert_eq!(rows[0].details.related(RelationKind::Call).count(), usize::from(has_call));
    }

    #[test]
    fn a_workload_has_callers_if_it_has_accepted_a_connection() {
        let ends = [(2, OpenEnd::TCP_ACCEPTED), (3, OpenEnd::TCP_LISTENER)]
            .map(|(id, kind)| OpenEnd { cgroup: CgroupId(id), kind, ..OpenEnd::zeroed() });
        let mut calls = Calls::default();
        calls.observe(&fake_tree(&["/db", "/web"], None), &ends, &Servers::among(&ends), 0);
        let mut rows = ["/db", "/web"].map(|path| behind(row(path, &[]), "/hog", 100));
        calls.add_to_rows(&mut rows, 1);
        assert_eq!(
            rows.map(|row| row.details.tasks.is_some_and(|tasks| tasks.has_callers)),
            [true, false]
        );
    }

    #[test]
    fn a_call_is_named_in_the_callers_row_if_that_waited_for_the_server() {
        let woken = |path, waker| related(row(path, &[]), RelationKind::Wakeup, waker, 100);
        check(woken("/web", "/db"), 1, true);
        check(behind(row("/web", &[]), "/db", 100), 1, true);
        check(behind(woken("/web", "/db"), "/db", 100), 1, true);
        check(behind(row("/web", &[]), "/db", 1), 1, false);
        check(woken("/db", "/web"), 1, false);
        check(woken("/web", "/db"), REMEMBERED_NS, false);
    }
}
