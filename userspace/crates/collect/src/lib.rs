//! Measures a host, and makes an [`Interval`](cgmeter_model::Interval) of each stretch of time.
//! All of the agent's `unsafe` code is here, in [`probe`].
//!
//! | Module | Job |
//! |---|---|
//! | [`probe`] | loads BPF, opens counters, reads totals |
//! | [`workload`] | cgroup ids to paths and names |
//! | [`sources`] | the opt-in fields: delays, memory, disks, network, libvirt, resctrl |
//! | [`accounting`] | readings to rows: estimates and blame |
//! | [`Collector`] | drives all of those, on one thread |

#![deny(unsafe_code)]

pub mod accounting;
mod collector;
pub mod probe;
pub mod sources;
pub mod workload;

pub use self::collector::{
    Collector, Limit, LookPolicy, Running, Schedule, Settings, mean_turn, uncountable_events,
};
