//! Real container runtimes. Each test starts its own, on a [node](crate::host::node::Node).

mod containerd;
mod podman;

pub use self::containerd::Containerd;
pub use self::podman::{IMAGE, Podman};

/// How far a container's CPU time may be off, for a second of work. runc moves its process into the
/// container, and on a busy machine the next 10 ms of that process have been seen to go to its old
/// cgroup.
pub const TOLERANCE_PERCENT: f64 = 5.0;
