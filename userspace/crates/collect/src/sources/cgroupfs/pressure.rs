//! The files of pressure stall information (PSI), which only version 2 has.

use cgmeter_model::{CgroupPath, Field, Usage};

use super::CgroupDir;
use crate::workload::Controller;

/// The files in the order of [`Field::PRESSURE`]. Each has a line for `some`, and then one for `full`.
const FILES: [&str; 3] = ["cpu.pressure", "memory.pressure", "io.pressure"];

#[derive(Clone)]
pub struct PressureFiles(pub(super) Option<Controller>);

impl PressureFiles {
    /// Sets a cgroup's stall times since it was made in `totals`.
    pub fn read_totals(&self, path: &CgroupPath, totals: &mut Usage) -> Option<()> {
        let dir = CgroupDir::of(&self.0, path)?;
        for (file, some_and_full) in FILES.into_iter().zip(Field::PRESSURE.chunks(2)) {
            for (line, field) in dir.read(file)?.lines().zip(some_and_full) {
                let (_, total_us) = line.rsplit_once("total=")?;
                totals.set(*field, total_us.parse::<u64>().ok()?.saturating_mul(1000));
            }
        }
        Some(())
    }
}
