//! How the programs name a cgroup.

use bytemuck::{Pod, Zeroable};

/// The bits of a word that an id leaves free, for the number of a shard.
pub(crate) const SHARD_BITS: u32 = 8;

/// A cgroup's kernfs id, which is also its directory's inode number. Unlike a
/// path, it is never reused.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct CgroupId(pub u64);

impl CgroupId {
    /// The id that is charged for cgroups that have no row.
    pub const UNATTRIBUTED: Self = Self(0);
    /// The id that owns a CPU with nothing to run.
    pub const IDLE: Self = Self(u64::MAX >> SHARD_BITS);
}
