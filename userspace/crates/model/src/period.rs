//! A stretch of the wall clock, which is how people ask about the past.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub start_unix_ns: u64,
    pub end_unix_ns: u64,
}

impl Period {
    /// All of time, up to the largest that SQLite's integers hold.
    pub const ALL: Self = Self::new(0, i64::MAX.cast_unsigned());

    pub const fn new(start_unix_ns: u64, end_unix_ns: u64) -> Self {
        Self { start_unix_ns, end_unix_ns }
    }

    pub fn before(end_unix_ns: u64, length_ns: u64) -> Self {
        Self::new(end_unix_ns.saturating_sub(length_ns), end_unix_ns)
    }

    pub fn after(start_unix_ns: u64, length_ns: u64) -> Self {
        Self::new(start_unix_ns, start_unix_ns.saturating_add(length_ns))
    }

    pub fn around(unix_ns: u64, length_ns: u64) -> Self {
        Self::after(unix_ns.saturating_sub(length_ns / 2), length_ns)
    }

    pub fn ns(self) -> u64 {
        self.end_unix_ns.saturating_sub(self.start_unix_ns)
    }

    pub fn middle_unix_ns(self) -> u64 {
        self.start_unix_ns + self.ns() / 2
    }

    pub fn contains(self, unix_ns: u64) -> bool {
        (self.start_unix_ns..=self.end_unix_ns).contains(&unix_ns)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start_unix_ns < other.end_unix_ns && other.start_unix_ns < self.end_unix_ns
    }

    /// The shortest period that holds both.
    pub fn union(self, other: Self) -> Self {
        Self::new(
            self.start_unix_ns.min(other.start_unix_ns),
            self.end_unix_ns.max(other.end_unix_ns),
        )
    }

    /// The time that is in both. Its length is zero if they do not overlap.
    pub fn intersection(self, other: Self) -> Self {
        Self::new(
            self.start_unix_ns.max(other.start_unix_ns),
            self.end_unix_ns.min(other.end_unix_ns),
        )
    }

    /// Sorts the periods, and joins those that overlap or are at most `gap_ns` apart.
    pub fn joined(mut periods: Vec<Self>, gap_ns: u64) -> Vec<Self> {
        periods.sort_by_key(|period| period.start_unix_ns);
        periods.dedup_by(|later, earlier| {
            let is_near = Self::new(earlier.end_unix_ns, later.start_unix_ns).ns() <= gap_ns;
            if is_near {
                *earlier = earlier.union(*later);
            }
            is_near
        });
        periods
    }

    /// Cuts the period into `parts` equal parts, and gives the index of the one that holds `unix_ns`. A
    /// time outside the period gets the nearest part.
    pub fn part_with(self, unix_ns: u64, parts: usize) -> usize {
        let offset_ns = unix_ns.saturating_sub(self.start_unix_ns);
        (super::rescale(offset_ns, parts as u64, self.ns()) as usize).min(parts - 1)
    }
}
