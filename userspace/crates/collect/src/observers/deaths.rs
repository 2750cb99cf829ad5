//! Follows the processes that end by a signal or with a status other than zero.

use cgmeter_abi::CgroupId;
use cgmeter_abi::states::{DeathKey, DeathSums};
use cgmeter_model::{Deaths, Ending, Key};
use foldhash::HashMap;

use super::workload_of;
use crate::workload::Tree;

#[derive(Default)]
pub struct DeathWatch {
    /// The latest second in which a workload had deaths of a kind, if that second may not be over. The
    /// deaths of one second can come in several parts, and from several cgroups.
    latest_s: HashMap<(Key, Ending, bool), u32>,
}

impl DeathWatch {
    /// Takes in the kernel's sums, and returns what to add to each cgroup.
    pub fn observe(
        &mut self,
        tree: &Tree,
        mut sums: Vec<(DeathKey, DeathSums)>,
    ) -> Vec<(CgroupId, Deaths)> {
        sums.sort_unstable_by_key(|(key, _)| key.mono_s);
        let Some(newest_s) = sums.last().map(|(key, _)| key.mono_s) else { return Vec::new() };
        let mut all = Vec::new();
        for (key, DeathSums { count, lived_ns, cpu_ns }) in sums {
            let Some(workload) = workload_of(tree, key.cgroup).filter(|_| count != 0) else {
                continue;
            };
            let ending = ending_of(key.status);
            let are_children = key.are_children != 0;
            let latest_s = self.latest_s.entry((workload, ending, are_children)).or_default();
            let occasions = u64::from(key.mono_s > *latest_s);
            *latest_s = key.mono_s.max(*latest_s);
            let deaths = Deaths { ending, are_children, count, occasions, lived_ns, cpu_ns };
            all.push((key.cgroup, deaths));
        }
        self.latest_s.retain(|_, second| *second + 1 >= newest_s);
        all
    }
}

fn ending_of(status: u16) -> Ending {
    let status = i32::from(status);
    if libc::WIFSIGNALED(status) {
        Ending::Signal(libc::WTERMSIG(status) as u8)
    } else {
        Ending::Status(libc::WEXITSTATUS(status) as u8)
    }
}

/// Whether it is a signal whose default action is to dump core, as `signal(7)` lists them.
pub fn is_crash(ending: Ending) -> bool {
    use libc::{
        SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ,
    };
    let dumping =
        [SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGXCPU, SIGXFSZ, SIGSYS];
    matches!(ending, Ending::Signal(signal) if dumping.contains(&signal.into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::fake_tree;

    #[test]
    fn each_second_is_one_occasion_however_its_deaths_arrive() {
        const ABORTED_WITH_CORE: u16 = 0x86;
        let tree = fake_tree(&["/a"], None);
        let mut watch = DeathWatch::default();
        let mut observe = |deaths: &[(u32, u16)]| {
            let sum = |&(mono_s, status): &(u32, u16)| {
                let key = DeathKey { cgroup: CgroupId(2), mono_s, status, are_children: 0 };
                (key, DeathSums { count: 3, lived_ns: 0, cpu_ns: 0 })
            };
            let seen = watch.observe(&tree, deaths.iter().map(sum).collect());
            Vec::from_iter(seen.iter().map(|(_, deaths)| (deaths.ending, deaths.occasions)))
        };
        assert_eq!(observe(&[(11, 6), (10, 6)]), [(Ending::Signal(6), 1); 2]);
        assert_eq!(observe(&[(11, ABORTED_WITH_CORE)]), [(Ending::Signal(6), 0)]);
        assert_eq!(observe(&[(11, 6 << 8)]), [(Ending::Status(6), 1)]);
    }
}
