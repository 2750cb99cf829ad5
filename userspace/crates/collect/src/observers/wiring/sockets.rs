//! Makes the passes over sockets and threads, and gives what they find to the observers of replies and
//! of calls.

use anyhow::{Context, Result};
use cgmeter_model::Row;

use super::Observers;
use crate::accounting::Accounts;
use crate::accounting::connections::Servers;
use crate::probe::{Probe, mono_ns};
use crate::stopwatch::Stopwatch;
use crate::workload::Tree;

const SLOW_SOCKETS: &str = "so many sockets and threads are in use that sockets are sampled less often than every 5 s, so \
    the time for which replies are owed and awaited is a rough estimate";
const TOO_MANY_ENDS: &str = "there are too many sockets and pipes in use to list them all, so who waits \
    for whom is not known, or only in part";

impl Observers {
    pub fn sample_sockets(
        &mut self,
        probe: &mut Probe,
        tree: &Tree,
        accounts: &mut Accounts,
    ) -> Result<()> {
        let stopwatch = Stopwatch::start();
        let sampled = self.pass_over_sockets(probe, tree, accounts);
        let has_waits = self.replies.has_waits();
        self.replies.pace.pay(stopwatch.worked(), has_waits);
        sampled.inspect_err(|_| self.replies.miss_sample()).context("finding who waits for whom")
    }

    pub(super) fn add_replies(&mut self, rows: &mut [Row], named_by_ns: u64) {
        self.replies.move_to_rows(rows, named_by_ns);
        self.calls.add_to_rows(rows, mono_ns());
        if !self.replies.is_whole() || self.calls.is_full {
            self.look.miss_calls();
        }
    }

    pub(super) fn socket_notes(&self) -> impl Iterator<Item = &'static str> {
        let notes =
            [(self.replies.pace.is_slowed(), SLOW_SOCKETS), (self.is_cut_short(), TOO_MANY_ENDS)];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note)
    }

    fn pass_over_sockets(
        &mut self,
        probe: &mut Probe,
        tree: &Tree,
        accounts: &mut Accounts,
    ) -> Result<()> {
        let now_ns = mono_ns();
        let plan = self.replies.plan_pass(now_ns);
        let mut found = probe.list_ends(plan.recent_ns, plan.lists_idle)?;
        if !found.has_all && plan.lists_idle {
            // Those that are idle must not crowd out those that wait.
            found = probe.list_ends(plan.recent_ns, false)?;
        }
        let servers = Servers::among(&found.ends);
        self.calls.observe(tree, &found.ends, &servers, now_ns);
        let Some(mut sample) = self.replies.sample(tree, &found, &servers, now_ns) else {
            return Ok(());
        };
        if let Some(longest_sleep_ns) = sample.longest_sleep_to_list_ns()
            && let Some(threads) = probe.list_threads(longest_sleep_ns)?
        {
            sample.add_threads(&threads);
        }
        if self.replies.observe(tree, accounts, sample, now_ns) {
            self.pace.observe_slow_replies(now_ns);
        }
        Ok(())
    }

    fn is_cut_short(&self) -> bool {
        self.replies.is_cut_short || self.calls.is_full
    }
}
