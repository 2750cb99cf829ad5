//! What can hold a workload back, and whose doing it is.

use std::net::SocketAddr;
use std::sync::Arc;

use cgmeter_model::{Awaited, Basis, Resource, Workload};

#[derive(Clone, Debug)]
pub struct Cause {
    pub verdict: Verdict,
    /// It is summed over threads, or for slow replies over connections. A kill, a crash and a refusal take no time.
    pub lost_ns: u64,
    pub culprit: Option<Arc<Workload>>,
    /// The waits for replies through which it acts, if it does through some.
    pub awaited: Option<Box<Awaited>>,
    /// Whether the culprit is only the likeliest.
    pub is_guess: bool,
    /// Whether it is a stall on a disk that mostly has the workload's own requests.
    pub is_own_io: bool,
    /// Whether the workload usually loses about as much in this way. It is false with no past.
    pub is_standing: bool,
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Frozen,
    Crash,
    Pids,
    Quota,
    OwnThreads,
    Neighbour {
        /// The culprit's share of the wait behind all neighbours, or else that of the first.
        first_share: f64,
        /// Whether most of that wait was behind workloads that were left out of the measurement.
        is_mostly_unnamed: bool,
    },
    /// It has long waits for a CPU, and no cause that was seen accounts for them.
    Unknown,
    Stall(Resource),
    /// It runs slower while the culprit runs on another CPU.
    Interference,
    /// It calls the culprit, and this is what holds that back.
    Dependency(Box<Cause>),
    Slow(Slow),
}

/// Why replies are slow, where the scheduler shows nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slow {
    /// It waits for a peer that is no workload of this host.
    Peer,
    Saturated,
    OwnLock,
    Backlog,
    Network,
    Unexplained,
}

impl Cause {
    pub fn new(verdict: Verdict, lost_ns: u64, culprit: Option<&Arc<Workload>>) -> Self {
        Self {
            verdict,
            lost_ns,
            culprit: culprit.cloned(),
            awaited: None,
            is_guess: false,
            is_own_io: false,
            is_standing: false,
        }
    }

    /// The cause at the end of the chain, and the workload that it holds back if that is another.
    pub fn root(&self) -> (&Self, Option<&Arc<Workload>>) {
        let Verdict::Dependency(inner) = &self.verdict else { return (self, None) };
        let (root, held_back) = inner.root();
        (root, held_back.or(self.culprit.as_ref()))
    }

    pub fn blames(&self, workload: &Workload) -> bool {
        self.culprit.as_ref().is_some_and(|culprit| culprit.key == workload.key)
    }

    /// Whether the workload only gets in its own way.
    pub fn is_own_doing(&self) -> bool {
        let is_within =
            matches!(self.verdict, Verdict::OwnThreads | Verdict::Slow(Slow::Saturated));
        self.is_own_io || (is_within && self.culprit.is_none())
    }

    /// The address of the peer that it waits for, if that is no workload of this host.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.awaited.as_ref()?.peer.address()
    }

    /// Whether its time is that of waits for replies, and not that of threads.
    pub fn is_of_replies(&self) -> bool {
        self.awaited.is_some() || matches!(self.verdict, Verdict::Slow(_))
    }

    /// How it is known.
    pub fn basis(&self) -> Basis {
        let is_counted = matches!(
            self.verdict,
            Verdict::Frozen | Verdict::Crash | Verdict::Pids | Verdict::Quota
        );
        let is_timed = self.culprit.is_none()
            && matches!(self.verdict, Verdict::Stall(Resource::Disk | Resource::Memory));
        if self.is_guess {
            Basis::Inferred
        } else if is_counted || is_timed {
            Basis::Exact
        } else {
            Basis::Sampled
        }
    }
}

impl Verdict {
    /// As JSON has it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Frozen => "frozen",
            Self::Crash => "crash",
            Self::Pids => "pids",
            Self::Quota => "quota",
            Self::OwnThreads => "own_threads",
            Self::Neighbour { .. } => "neighbour",
            Self::Unknown | Self::Slow(Slow::Unexplained) => "unknown",
            Self::Stall(Resource::Kernel) => "blocked",
            Self::Stall(resource) => resource.name(),
            Self::Interference => "interference",
            Self::Dependency(_) | Self::Slow(Slow::Peer) => "dependency",
            Self::Slow(Slow::Saturated) => "saturated",
            Self::Slow(Slow::OwnLock) => "own_lock",
            Self::Slow(Slow::Backlog) => "backlog",
            Self::Slow(Slow::Network) => "network",
        }
    }
}
