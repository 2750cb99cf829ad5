//! What a right answer says. Workloads go by their names below the case's cgroup, such as `api`.

use serde_json::Value;

pub const QUOTA_FILES: &[&str] = &["cpu.max", "cpu.cfs_quota_us"];
pub const MEMORY_FILES: &[&str] = &["memory.max", "memory.limit_in_bytes"];

type Names = Vec<&'static str>;

#[derive(Default)]
pub struct Expected {
    /// The workload that is asked about by name.
    pub subject: &'static str,
    pub kind: Kind,
    pub culprit: Option<&'static str>,
    /// Others that an answer may blame.
    pub may_blame: Names,
    /// Those that a workload may be said to wait for, besides the subject.
    pub servers: Names,
    /// Restraining any other is harmful. Here and in `aggressors`, a name's start is enough.
    pub may_restrain: Names,
    /// Listing one of these as held back takes the culprit for the victim.
    pub aggressors: Names,
    /// An answer that lacks one of these is partly right.
    pub details: Vec<Detail>,
}

#[derive(Default)]
pub enum Kind {
    /// No workload is held back.
    #[default]
    Healthy,
    /// The subject is not held back, though another is.
    Unharmed,
    /// The subject is held back, and has one of these verdicts.
    Cause(&'static [&'static str]),
}

pub enum Detail {
    /// `evidence.limits` has a file that starts with one of these, on that workload if one is given.
    Limit(Option<&'static str>, &'static [&'static str]),
    /// The chain ends in this workload, with this verdict.
    Root(&'static str, &'static str),
    /// This member of `evidence` passes the test.
    Evidence(&'static str, fn(&Value) -> bool),
    /// The same for a member of the answer itself.
    Member(&'static str, fn(&Value) -> bool),
    /// `summary` or `next_step` has these words.
    Words(&'static str, &'static str),
}

impl Expected {
    pub fn healthy(subject: &'static str) -> Self {
        Self { subject, ..Self::default() }
    }

    pub fn unharmed(subject: &'static str) -> Self {
        Self { subject, kind: Kind::Unharmed, ..Self::default() }
    }

    pub fn cause(subject: &'static str, verdicts: &'static [&'static str]) -> Self {
        Self { subject, kind: Kind::Cause(verdicts), ..Self::default() }
    }

    /// The culprit is one that must not be restrained, and may be held back itself.
    pub fn culprit(self, name: &'static str) -> Self {
        Self { culprit: Some(name), ..self }
    }

    /// The culprit is an aggressor, which may be restrained.
    pub fn because_of(self, name: &'static str) -> Self {
        self.culprit(name).may_restrain(name).aggressor(name)
    }

    pub fn may_blame(mut self, name: &'static str) -> Self {
        self.may_blame.push(name);
        self
    }

    pub fn server(mut self, name: &'static str) -> Self {
        self.servers.push(name);
        self
    }

    pub fn may_restrain(mut self, name: &'static str) -> Self {
        self.may_restrain.push(name);
        self
    }

    pub fn aggressor(mut self, name: &'static str) -> Self {
        self.aggressors.push(name);
        self
    }

    pub fn limit(self, on: &'static str, files: &'static [&'static str]) -> Self {
        self.with(Detail::Limit(Some(on), files))
    }

    pub fn evidence(self, member: &'static str, test: fn(&Value) -> bool) -> Self {
        self.with(Detail::Evidence(member, test))
    }

    pub fn with(mut self, detail: Detail) -> Self {
        self.details.push(detail);
        self
    }
}
