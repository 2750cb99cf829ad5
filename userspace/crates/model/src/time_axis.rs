//! The times that have data, laid end to end. A gap that would dwarf them, as after a step of the clock
//! or a month's downtime, is cut short.

use super::Period;

/// The data is at least this many times as long as one cut: enough to be seen, and no more.
const DATA_PER_CUT: u64 = 30;

#[derive(Clone, Debug, Default)]
pub struct TimeAxis {
    /// The periods between the cuts, the earliest first. They may have shorter gaps within them.
    sections: Vec<Period>,
    /// The length that each cut takes on the axis.
    cut_ns: u64,
}

impl TimeAxis {
    /// A gap is cut if it is longer than all of the stretches together.
    pub fn new(stretches: Vec<Period>) -> Self {
        let stretches = Period::joined(stretches, 0);
        let data_ns = stretches.iter().map(|stretch| stretch.ns()).sum();
        let sections = Period::joined(stretches, data_ns);
        // However many cuts there are, they take less of the axis than the data does.
        Self { cut_ns: data_ns / (DATA_PER_CUT + sections.len() as u64), sections }
    }

    pub fn sections(&self) -> &[Period] {
        &self.sections
    }

    /// From the start of the first section to the end of the last.
    pub fn period(&self) -> Period {
        self.sections.iter().copied().reduce(Period::union).unwrap_or_default()
    }

    /// The length of the axis.
    pub fn ns(&self) -> u64 {
        self.offset_ns(u64::MAX)
    }

    /// How far along the axis a time is. One that is outside the axis is at the nearer end.
    pub fn offset_ns(&self, unix_ns: u64) -> u64 {
        let mut offset_ns = 0;
        for (index, section) in self.sections.iter().enumerate() {
            let is_last = index + 1 == self.sections.len();
            let length_ns = section.ns() + if is_last { 0 } else { self.cut_ns };
            offset_ns += unix_ns.saturating_sub(section.start_unix_ns).min(length_ns);
        }
        offset_ns
    }

    /// The reverse of [`offset_ns`](Self::offset_ns).
    pub fn unix_ns(&self, mut offset_ns: u64) -> u64 {
        for section in &self.sections {
            match offset_ns.checked_sub(section.ns() + self.cut_ns) {
                Some(rest_ns) => offset_ns = rest_ns,
                None => return section.start_unix_ns + offset_ns,
            }
        }
        self.sections.last().map_or(0, |last| last.end_unix_ns)
    }

    /// Like [`Period::part_with`], for equal parts of the axis.
    pub fn part_with(&self, unix_ns: u64, parts: usize) -> usize {
        Period::new(0, self.ns()).part_with(self.offset_ns(unix_ns), parts)
    }
}

impl From<Period> for TimeAxis {
    fn from(period: Period) -> Self {
        Self::new(vec![period])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gap_that_dwarfs_the_data_is_cut() {
        let stretches = [(9000, 9120), (100, 200), (150, 250), (300, 350)];
        let axis = TimeAxis::new(stretches.map(|(start, end)| Period::new(start, end)).into());
        assert_eq!(axis.sections(), [Period::new(100, 350), Period::new(9000, 9120)]);
        // The data takes 320, so the cut takes 10.
        assert_eq!(
            [0, 300, 5000, 9001, 9999].map(|ns| axis.offset_ns(ns)),
            [0, 200, 260, 261, 380]
        );
        assert_eq!([0, 200, 261, 380].map(|ns| axis.unix_ns(ns)), [100, 300, 9001, 9120]);
    }
}
