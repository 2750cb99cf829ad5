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
    isolated_at_boot: Vec<u32>,
    /// The file that lists the CPUs of isolated cpuset partitions. It exists from Linux 6.8.
    partitions: Option<PathBuf>,
}

impl Isolation {
    /// `cgroup2` is where the root of that hierarchy is mounted.
    pub fn new(settings: &QuietSettings, cgroup2: Option<&Path>) -> Self {
        let named = settings.named.clone();
        if settings.interrupts_isolated {
            return Self { named, ..Self::default() };
        }
        let partitions = cgroup2.map(|root| root.join("cpuset.cpus.isolated"));
        Self { named, isolated_at_boot: host::isolated_cpus(), partitions }
    }

    /// The CPUs that are quiet now, in order. Partitions come and go.
    pub fn quiet_cpus(&self) -> Vec<u32> {
        let listed = self.partitions.as_ref().and_then(|file| fs::read_to_string(file).ok());
        let mut quiet = listed.and_then(|list| cpu_list(list.trim())).unwrap_or_default();
        quiet.extend(&self.named);
        quiet.extend(&self.isolated_at_boot);
        quiet.sort_unstable();
        quiet.dedup();
        quiet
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
            isolation.quiet_cpus()
        };
        assert_eq!(quiet_with("900-902\n", false), [900, 901, 902]);
        assert_eq!(quiet_with("\n", false), [901]);
        assert_eq!(quiet_with("900-902\n", true), [901]);
    }
}
