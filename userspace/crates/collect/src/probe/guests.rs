//! Decides whether the core's events count while a guest runs. They do wherever that is harmless,
//! or a VM would show only the figures of its emulator.

use std::path::Path;

use cgmeter_events::Plan;

use super::{availability, host};

/// Why guests are left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GuestsExcluded {
    #[error("KVM's mediated PMU is on, and no VM could start beside an event that counts guests")]
    MediatedPmu,
    #[error("this PMU refuses to count them")]
    Refused,
}

/// Changes the plan to leave guests out, if it must.
pub fn exclude_if_needed(plan: &mut Plan, sysfs: &Path, online: &[u32]) -> Option<GuestsExcluded> {
    // The mediated PMU is checked first, since even a trial could keep a VM from starting.
    let why = if plan.uses_core_pmu() && host::has_mediated_pmu(sysfs) {
        GuestsExcluded::MediatedPmu
    } else if availability::refuses_to_count_guests(plan, online) {
        GuestsExcluded::Refused
    } else {
        return None;
    };
    plan.exclude_guests(&format!("it counts only guests, and {why}"));
    Some(why)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// For `cycles`, `cs` and `instructions:G`, whether each leaves guests out, if it can be counted.
    fn check(parameter: &str, expected: [Option<bool>; 3]) {
        let sysfs = tempfile::tempdir().unwrap();
        let parameters = sysfs.path().join("module/kvm_amd/parameters");
        fs::create_dir_all(&parameters).unwrap();
        fs::write(parameters.join("enable_mediated_pmu"), parameter).unwrap();
        let mut plan = cgmeter_testing::select(&["cycles,cs,instructions:G".into()]).unwrap().plan;
        exclude_if_needed(&mut plan, sysfs.path(), &[]);
        let excludes = |column| Some(plan.counter(column, 0)?.encoding.exclude.guest);
        assert_eq!([0, 1, 2].map(excludes), expected);
    }

    #[test]
    fn beside_a_mediated_pmu_no_event_of_the_core_counts_guests() {
        check("N\n", [Some(false); 3]);
        check("Y\n", [Some(true), Some(false), None]);
    }
}
