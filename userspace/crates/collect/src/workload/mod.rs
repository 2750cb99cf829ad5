//! From a cgroup's id to its path, and from that to the thing that people call it.

mod filter;
mod hierarchy;
mod host_root;
mod identity;
mod listing;
mod mounts;
mod names;
mod pending;
mod tree;

use cgmeter_model::{CgroupPath, Key};

pub use self::filter::Filter;
pub use self::hierarchy::{Controller, Hierarchy, ROOT};
pub use self::host_root::HostRoot;
pub use self::listing::ListedCgroup;
pub use self::names::{NameSource, Namer, Naming};
pub use self::pending::PendingWorkload;
pub use self::tree::{Cgroup, GroupBy, MAX_DEPTH, MAX_PATH_BYTES, Tree};
