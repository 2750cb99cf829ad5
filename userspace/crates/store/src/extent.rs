//! How far an archive goes, and which hosts' data it has for which times.

use cgmeter_model::{Period, TimeAxis, VERSION};
use serde::{Deserialize, Serialize};

use super::continuity::LEAST_GAP_NS;

/// These bound the size of an extent. The shortest gaps are forgotten first, and the earliest hosts.
const MOST_STRETCHES: usize = 256;
const MOST_HOSTS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extent {
    /// The newest version of the format that an agent knows, which decides what it can be asked.
    #[serde(default = "first_version")]
    pub version: u32,
    pub period: Period,
    /// The last interval. It is not the latest by the clock if that has been set back.
    pub last: Period,
    /// For an agent, where the part in its memory starts.
    pub memory_start_unix_ns: Option<u64>,
    /// Why an agent's recording is not included.
    pub unreadable: Option<String>,
    /// The host of the last interval comes last. An agent may leave them out.
    #[serde(default)]
    pub hosts: Vec<HostExtent>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostExtent {
    /// `None` if it is not known, as when the definitions are damaged. It may then be any host.
    pub name: Option<String>,
    /// The times that have data, the earliest first.
    pub stretches: Vec<Period>,
}

impl Extent {
    /// The extent of one host's intervals with these periods, in the order in which they were measured.
    pub(super) fn of(host: Option<String>, periods: &[Period]) -> Option<Self> {
        Some(Self {
            version: VERSION,
            period: periods.iter().copied().reduce(Period::union)?,
            last: *periods.last()?,
            memory_start_unix_ns: None,
            unreadable: None,
            hosts: vec![HostExtent { name: host, stretches: stretches(periods.to_vec()) }],
        })
    }

    /// Like [`of`](Self::of), for intervals that are all in an agent's memory.
    pub(super) fn of_memory(host: Option<String>, periods: &[Period]) -> Option<Self> {
        let extent = Self::of(host, periods)?;
        Some(Self { memory_start_unix_ns: Some(extent.period.start_unix_ns), ..extent })
    }

    pub fn followed_by(self, later: Self) -> Self {
        let mut hosts = self.hosts;
        for mut host in later.hosts {
            if let Some(at) = hosts.iter().position(|known| known.name == host.name) {
                host.stretches = stretches([hosts.remove(at).stretches, host.stretches].concat());
            }
            hosts.push(host);
        }
        hosts.drain(..hosts.len().saturating_sub(MOST_HOSTS));
        Self { period: self.period.union(later.period), hosts, ..later }
    }

    /// The host that a read of `period` is about: the last of those that have data then. So a read of
    /// any part of what that gave is about the same host.
    pub fn host_for(&self, period: Period) -> Option<&str> {
        let has_data = |host: &&HostExtent| host.within(period).next().is_some();
        self.hosts.iter().rev().filter(has_data).find_map(|host| host.name.as_deref())
    }

    /// The times for which a read of `period` has data.
    pub fn axis(&self, period: Period) -> TimeAxis {
        if self.hosts.is_empty() {
            return period.intersection(self.period).into();
        }
        let name = self.host_for(period);
        let hosts = self.hosts.iter().filter(|host| may_be_same_host(host.name.as_deref(), name));
        TimeAxis::new(hosts.flat_map(|host| host.within(period)).collect())
    }

    /// The time around the last interval, without what a far step of the clock has put elsewhere.
    pub fn latest_section(&self) -> Period {
        let axis = self.axis(Period::ALL);
        let latest = axis.sections().iter().find(|section| section.overlaps(self.last));
        latest.copied().unwrap_or(self.period)
    }
}

impl HostExtent {
    fn within(&self, period: Period) -> impl Iterator<Item = Period> {
        let overlapping = self.stretches.iter().filter(move |stretch| stretch.overlaps(period));
        overlapping.map(move |stretch| stretch.intersection(period))
    }
}

/// Data that has no host's name may be from any host.
pub fn may_be_same_host(name: Option<&str>, other: Option<&str>) -> bool {
    name.zip(other).is_none_or(|(name, other)| name == other)
}

/// An agent of version 1 does not say which it is.
pub fn first_version() -> u32 {
    1
}

fn stretches(periods: Vec<Period>) -> Vec<Period> {
    let mut gap_ns = LEAST_GAP_NS;
    let mut stretches = Period::joined(periods, gap_ns);
    while stretches.len() > MOST_STRETCHES {
        gap_ns *= 2;
        stretches = Period::joined(stretches, gap_ns);
    }
    stretches
}
