//! What a workload can be stalled on, and the fields that each has.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::Field::{self, *};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Resource {
    Disk,
    Memory,
    /// Any other uninterruptible sleep.
    Kernel,
    Interrupts,
    Steal,
}

impl Resource {
    pub const ALL: [Self; 5] =
        [Self::Disk, Self::Memory, Self::Kernel, Self::Interrupts, Self::Steal];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The field for the whole stall on this resource.
    pub fn total(self) -> Field {
        match self {
            Self::Disk => DiskStallNs,
            Self::Memory => MemoryStallNs,
            Self::Kernel => KernelStallNs,
            Self::Interrupts => InterruptsStallNs,
            Self::Steal => StealStallNs,
        }
    }

    /// The parts of the total that are no named workload's doing.
    pub fn causes(self) -> impl Iterator<Item = Field> {
        let is_part =
            move |field: &Field| field.cause().is_some() && field.label() == Some(self.name());
        Field::ALL.iter().copied().filter(is_part)
    }

    /// The part that is the workload's own doing, where that can be told.
    pub fn own(self) -> Field {
        match self {
            Self::Disk => DiskSelfNs,
            Self::Memory => MemorySelfNs,
            Self::Interrupts => InterruptsSelfNs,
            Self::Kernel | Self::Steal => self.unknown(),
        }
    }

    /// The part whose cause is not known.
    pub fn unknown(self) -> Field {
        match self {
            Self::Disk => DiskUnknownNs,
            Self::Memory => MemoryUnknownNs,
            Self::Kernel => KernelUnknownNs,
            Self::Interrupts => InterruptsUnknownNs,
            Self::Steal => StealUnknownNs,
        }
    }

    /// The part for culprits that are not named. Interrupts and steal have no culprits.
    pub fn others(self) -> Field {
        match self {
            Self::Disk => DiskOthersNs,
            Self::Memory => MemoryOthersNs,
            Self::Kernel => KernelOthersNs,
            Self::Interrupts | Self::Steal => self.unknown(),
        }
    }
}
