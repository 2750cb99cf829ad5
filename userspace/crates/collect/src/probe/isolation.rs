//! Decides which CPUs are quiet, which means that the agent does not interrupt them once it is
//! counting. They are those that the user names, and by default those that the kernel isolates.

use std::fs;
use std::path::{Path, PathBuf};

use cgmeter_events::cpu_list;

use super::host;

/// What the user has said about quiet CPUs.
#[derive(Clone, Default)]
pub struct QuietSettings {
    pub named: Vec<u32>,
    pub interrupts_isolated: bool,
}

#[derive(Default)]
pub struct Isolation {
    named: Vec<u32>,
    interrupts_isolated: bool,
    isolated_at_boot: Vec<u32>,
    /// The file that lists the CPUs of isolated cpuset partitions. It exists from Linux 6.8.
    partitions: Option<PathBuf>,
}

impl Isolation {
    /// `cgroup2` is where the root of that hierarchy is mounted.
    pub fn new(settings: &QuietSettings, cgroup2: Option<&Path>) -> Self {
        Self {
            named: settings.named.clone(),
            interrupts_isolated: settings.interrupts_isolated,
            isolated_at_boot: host::isolated_cpus(),
            partitions: cgroup2.map(|root| root.join("cpuset.cpus.isolated")),
        }
    }

    /// Those of the `isolated` CPUs that are quiet.
    pub fn quiet_among(&self, isolated: &[u32]) -> Vec<u32> {
        let is_quiet = |cpu: &u32| !self.interrupts_isolated || self.is_named(*cpu);
        isolated.iter().copied().filter(is_quiet).collect()
    }

    /// The CPUs that the kernel or the user sets apart now, in order. Partitions come and go.
    pub fn isolated_cpus(&self) -> Vec<u32> {
        let listed = self.partitions.as_ref().and_then(|file| fs::read_to_string(file).ok());
        let mut isolated = listed.and_then(|list| cpu_list(list.trim())).unwrap_or_default();
        isolated.extend(&self.named);
        isolated.extend(&self.isolated_at_boot);
        isolated.sort_unstable();
        isolated.dedup();
        isolated
    }

    pub fn is_named(&self, cpu: u32) -> bool {
        self.named.contains(&cpu)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_quiet_while_it_lasts_unless_the_user_opts_out() {
        let root = tempfile::tempdir().unwrap();
        let quiet_with = |partitions: &str, interrupts_isolated| {
            let settings = QuietSettings { named: vec![901], interrupts_isolated };
            let mut isolation = Isolation::new(&settings, Some(root.path()));
            isolation.isolated_at_boot.clear();
            fs::write(root.path().join("cpuset.cpus.isolated"), partitions).unwrap();
            isolation.quiet_among(&isolation.isolated_cpus())
        };
        assert_eq!(quiet_with("900-902\n", false), [900, 901, 902]);
        assert_eq!(quiet_with("\n", false), [901]);
        assert_eq!(quiet_with("900-902\n", true), [901]);
    }
}
