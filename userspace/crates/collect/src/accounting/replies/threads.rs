//! Adds to a sample what the threads of the processes that owe slow replies are doing.

use cgmeter_abi::threads::SampledThread;
use cgmeter_model::ThreadTime;
use foldhash::HashMap;

use super::sample::{ONE, Sample, WorkloadSample};
use super::system_calls::Sleep;
use crate::probe::name_of;

/// A request that keeps no times is taken to be at most this old.
const LONGEST_SLEEP_NS: u64 = 60 * ONE;

/// A request's age is rounded to jiffies, and a thread is listed a moment after it.
const SLACK_NS: u64 = 10_000_000;

/// In one pass, a workload's threads of any further names are counted with no name.
const MOST_GROUPS: usize = 64;

impl Sample {
    /// How far back a pass over the threads must go, if one is wanted.
    pub fn longest_sleep_to_list_ns(&self) -> Option<u64> {
        let slow = self.workloads.values().filter(|own| own.slow_replies != 0);
        slow.map(WorkloadSample::longest_sleep_ns).max()
    }

    pub fn add_threads(&mut self, threads: &[SampledThread]) {
        let mut owing = HashMap::default();
        for (id, own) in self.workloads.iter_mut().filter(|(_, own)| own.slow_replies != 0) {
            own.replies.threads_seen_ns = ONE;
            owing.extend(own.owing.iter().map(|tgid| (*tgid, *id)));
        }
        for thread in threads {
            let Some(id) = owing.get(&thread.tgid) else { continue };
            let own = self.of(*id);
            let is_runnable = thread.is_runnable != 0;
            let is_at_work = is_runnable || thread.off_cpu_ns <= own.longest_sleep_ns();
            if is_at_work {
                let known = &own.replies.threads;
                let name = group_of(name_of(thread.name));
                let has_room =
                    known.len() < MOST_GROUPS || known.iter().any(|group| group.name == name);
                let sleep = (!is_runnable).then(|| Sleep::of(thread));
                let time = ThreadTime {
                    name: if has_room { name } else { String::new() },
                    is_for_another: sleep.as_ref().is_some_and(|sleep| sleep.is_for_another),
                    call: sleep.map(|sleep| sleep.call),
                    ns: ONE,
                };
                time.add_to(&mut own.replies.threads);
            }
        }
    }
}

impl WorkloadSample {
    /// A thread that fell asleep before the oldest request came is not at work on any.
    fn longest_sleep_ns(&self) -> u64 {
        self.oldest_request_ns.min(LONGEST_SLEEP_NS) + SLACK_NS
    }
}

/// The threads of a pool differ only in the number at the end of their names.
fn group_of(name: String) -> String {
    match name.trim_end_matches(|char: char| char.is_ascii_digit()) {
        stem if stem.len() < name.len() => format!("{stem}*"),
        _ => name,
    }
}
