//! Counts the interrupts that come of attaching and detaching hooks. The kernel patches its own code
//! for that, and on x86 interrupts every CPU several times for each place that it changes.
//!
//! How many times depends on the architecture and on the kernel's build, so it is measured.

use std::collections::{HashMap, VecDeque};
use std::fs;

use super::Probe;

/// Others' interrupts can only add to a measurement, so the least of this many is believed.
const MEASUREMENTS_KEPT: usize = 3;

/// After the first few, one change in this many is measured. `/proc/interrupts` is megabytes long on
/// a large host.
const MEASURED_EVERY: u64 = 16;

/// What the budget is charged for one hook where the interrupts cannot be measured. It is about what
/// each CPU gets from Linux 6.1 on x86.
const USUAL_INTERRUPTS_PER_HOOK: u64 = 12;

/// The changes that are made once counting has begun.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Patch {
    BeginLook,
    EndLook,
    /// To load a program and unload it again, with no hook.
    ScanStacks,
    BeginProgress,
    EndProgress,
    SleepCorrection,
}

#[derive(Default)]
pub struct Patching(HashMap<Patch, Measurements>);

#[derive(Default)]
struct Measurements {
    /// How often the change has been made.
    times: u64,
    /// The interrupts that each of the other CPUs got, the latest times that they were measured.
    latest: VecDeque<u64>,
}

impl Probe {
    /// Runs `change`, which attaches or detaches this many hooks, and counts its interrupts.
    pub(super) fn patch<T>(
        &mut self,
        patch: Patch,
        hooks: usize,
        change: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let is_due = self.patching.0.entry(patch).or_default().count_change();
        let before = if is_due { function_call_interrupts() } else { None };
        let result = change(self);
        let other_cpus = self.cpu_count().saturating_sub(1) as u64;
        let measured = before.and_then(|before| {
            function_call_interrupts()?.checked_sub(before)?.checked_div(other_cpus)
        });
        let each = self.patching.0.entry(patch).or_default().believed(measured);
        self.cpus.count_patch(each, USUAL_INTERRUPTS_PER_HOOK * hooks as u64);
        result
    }
}

impl Measurements {
    /// Notes one more change, and returns whether it is to be measured.
    fn count_change(&mut self) -> bool {
        self.times += 1;
        self.times <= MEASUREMENTS_KEPT as u64 || self.times.is_multiple_of(MEASURED_EVERY)
    }

    /// Takes in a measurement if there is one, and returns the interrupts to count for each CPU.
    fn believed(&mut self, measured: Option<u64>) -> Option<u64> {
        if let Some(count) = measured {
            self.latest.truncate(MEASUREMENTS_KEPT - 1);
            self.latest.push_front(count);
        }
        self.latest.iter().copied().min()
    }
}

/// The sum over all CPUs since boot. Some container runtimes hide the file, and POWER and s390x have no
/// such line.
fn function_call_interrupts() -> Option<u64> {
    sum_of_function_calls(&fs::read_to_string("/proc/interrupts").ok()?)
}

fn sum_of_function_calls(table: &str) -> Option<u64> {
    let line = table.lines().find(|line| line.ends_with("Function call interrupts"))?;
    Some(line.split_whitespace().skip(1).map_while(|count| count.parse::<u64>().ok()).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_is_found_on_x86_and_arm_and_is_absent_if_hidden() {
        let x86 =
            "  CPU0 CPU1\nRES: 5 6 Rescheduling interrupts\nCAL: 70 9 Function call interrupts\n";
        let arm =
            "  CPU0 CPU1\nIPI1:  3  4  Function call interrupts\nIPI2: 0 0 CPU stop interrupts\n";
        assert_eq!([x86, arm, ""].map(sum_of_function_calls), [Some(79), Some(7), None]);
    }

    #[test]
    fn a_measurement_that_others_have_added_to_is_not_believed_for_long() {
        let mut measurements = Measurements::default();
        let mut believed = Vec::new();
        for measured in [400, 120, 300, 999, 999] {
            let is_due = measurements.count_change();
            believed.push(measurements.believed(is_due.then_some(measured)));
        }
        assert_eq!(believed, [400, 120, 120, 120, 120].map(Some));
        assert_eq!(Measurements::default().believed(None), None);
    }
}
