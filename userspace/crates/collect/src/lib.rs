//! Measures a host, and makes an [`Interval`](cgmeter_model::Interval) of each stretch of time.
//! All of the agent's `unsafe` code is here, in [`probe`].
//!
//! | Module | Job |
//! |---|---|
//! | [`probe`] | loads BPF, opens counters, reads totals |
//! | [`workload`] | maps cgroup ids to paths and names |
//! | [`sources`] | reads the files of cgroups, and the opt-in fields: delays, memory, disks, network, libvirt, resctrl |
//! | [`accounting`] | turns readings into rows, with estimates and blame |
//! | `observers` | each follows one subject between intervals, such as quotas or interrupts, and adds it to the rows |
//! | [`Collector`] | wires all of those together, and fixes the order of each step |
//! | [`Running`] | the collector's thread, which decides when each step is taken |

#![deny(unsafe_code)]

pub mod accounting;
mod collector;
mod observers;
pub mod probe;
mod schedule;
pub mod sources;
pub mod stopwatch;
pub mod workload;

pub use self::collector::{Collector, Settings};
pub use self::observers::look::LookPolicy;
pub use self::observers::notes::{Limitation, uncountable_events};
pub use self::schedule::{Running, Schedule, mean_turn};
