//! Charges what the opt-in sources say, beside the probe's readings.

use cgmeter_abi::CgroupId;

use super::Collector;

impl Collector {
    /// The first reading is only a baseline.
    pub(super) fn start_sources(&mut self, mono_ns: u64) {
        if let Some(sources) = &mut self.sources {
            sources.read(&self.tree, mono_ns, false);
        }
    }

    pub(super) fn read_sources(&mut self, mono_ns: u64, last: bool) {
        let Some(sources) = &mut self.sources else { return };
        for (id, usage) in sources.read(&self.tree, mono_ns, last) {
            self.accounts.charge(&self.tree, id, usage, mono_ns);
        }
    }

    /// Must come before the tree forgets the cgroup.
    pub(super) fn retire_from_sources(&mut self, id: CgroupId, mono_ns: u64) {
        let Some(sources) = &mut self.sources else { return };
        self.accounts.charge(&self.tree, id, sources.retire(&self.tree, id), mono_ns);
    }
}
