//! The waits that one pass has found, before they are summed.

use cgmeter_abi::CgroupId;
use cgmeter_abi::files::OpenEnd;
use cgmeter_model::Peer;

/// An idle server that has had a request for this long holds it on purpose, or was sent none.
pub const HELD_NS: u64 = 2_000_000_000;

#[derive(Default)]
pub struct Found<'a> {
    pub requests: Vec<Request<'a>>,
    pub calls: Vec<Call<'a>>,
}

/// A reply that a workload owes.
pub struct Request<'a> {
    pub end: &'a OpenEnd,
    /// It is `None` if the workload is left out, or the caller is a part of it.
    pub workload: Option<CgroupId>,
    pub wait: Wait,
}

/// A reply that a workload waits for.
pub struct Call<'a> {
    pub end: &'a OpenEnd,
    pub workload: CgroupId,
    /// It is `None` if the server is a part of the same workload.
    pub peer: Option<Peer<CgroupId>>,
    pub wait: Wait,
    /// The position of its other end among the requests.
    pub request: Option<usize>,
    /// Whether it is still out, though the caller for whom it was made has given up.
    pub is_abandoned: bool,
}

impl Call<'_> {
    /// Whether it has waited long, and is seen to be no long poll.
    pub fn is_stuck(&self) -> bool {
        let Wait { place, age_ns, hold } = self.wait;
        let is_seen = self.request.is_some()
            || self.is_abandoned
            || matches!(place, Place::Network | Place::Unread);
        hold == Hold::No && is_seen && age_ns >= Some(HELD_NS)
    }
}

#[derive(Clone, Copy)]
pub struct Wait {
    pub place: Place,
    /// Only TCP keeps times.
    pub age_ns: Option<u64>,
    pub hold: Hold,
}

/// Where a request is, by the parts of [`Waits`](cgmeter_model::Waits).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Network,
    Unacknowledged,
    Unread,
    AtWork,
    AtIdleServer,
}

/// Whether it may be that nobody waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    No,
    /// It is held, unless another wait accounts for it.
    Maybe,
    /// It has been answered, unless another wait shows that what the server sent was only a handshake.
    MaybeAnswered,
    Yes,
}
